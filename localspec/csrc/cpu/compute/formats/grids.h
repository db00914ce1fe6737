// The IQ formats below four bits, in which an index chooses 4 or 8 weights from a grid of points.
// The indices stay as they are: plain codes would unpack faster, but take 22% to 55% more memory.
#pragma once

#include "../grid.h"
#include "blocks.h"

namespace localspec {
namespace {

template <ggml_type TYPE, int SIZE, int HEAD, class Step>
struct GridBlocks : Blocks<TYPE, 256, SIZE, HEAD, Step> {
    static constexpr bool LOOPED = true;
};

constexpr Table PARITY({0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0}, 0);

// Each byte has seven signs, and the eighth makes an even number of them negative.
INLINE U with_parity(U x) { return x | lookup(PARITY.bytes, bits(x ^ x >> 4, 0, 4)); }

// The signs of 32 weights, from the low 28 bits.
INLINE U packed_signs(U x) {
    const U pairs = (x & 0x3fff) | (x << 2 & 0x3fff0000);
    return with_parity((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

INLINE U byte_of(U x, int index) { return x >> 8 * index & 255; }

// The scale `unit * (2 x + 1)`.
INLINE F odd(U x, F unit) { return fma(floats(x), unit + unit, unit); }

// Writes a step's codes, from 8 points of four weights or 4 points of eight.
template <int SIZE, int N>
INLINE void read_points(const Grid<SIZE>& grid, const U (&points)[N], U signs, int panel,
                        auto& to) {
    UNROLL for (int j = 0; j < 8; j++) {
        const U ranks = N == 8 ? points[j % N] : bits(points[j / 2], j % 2 * 4, 4);
        to.codes[j][panel] = lookup(grid.levels, ranks | flags(signs, j));
    }
}

struct IQ3_XXS : GridBlocks<GGML_TYPE_IQ3_XXS, 98, 2, IntegerStep<7, WIDE_GRID_OFFSET>> {
    static INLINE void read(auto p, int s, Step& to) {
        U points[8];
        UNROLL for (int j = 0; j < 8; j++) {
            points[j] = p.template entry<8>(IQ3_XXS_GRID.points, 2 + 8 * s + j / 4 * 4, j % 4);
        }
        const U rest = p.word(66 + 4 * s);
        to.scale[0][p.index] = odd(rest >> 28, p.half(0) * 0.25f);
        read_points(IQ3_XXS_GRID, points, packed_signs(rest), p.index, to);
    }
};

struct IQ3_S : GridBlocks<GGML_TYPE_IQ3_S, 110, 2, IntegerStep<5, NARROW_GRID_OFFSET>> {
    static INLINE void read(auto p, int s, Step& to) {
        const U high = p.word(66 + s / 4 * 4) >> s % 4 * 8;
        U points[8];
        UNROLL for (int j = 0; j < 8; j++) {
            const U both = p.template entry<8>(IQ3_S_GRID.points, 2 + 8 * s + j / 4 * 4, j % 4);
            points[j] = bits(both >> (bits(high, j, 1, 2) & 4), 0, 4);
        }
        to.scale[0][p.index] = odd(p.word(106) >> 4 * s & 15, p.half(0));
        read_points(IQ3_S_GRID, points, p.word(74 + 4 * s), p.index, to);
    }
};

struct IQ2_XXS : GridBlocks<GGML_TYPE_IQ2_XXS, 66, 2, IntegerStep<7, WIDE_GRID_OFFSET>> {
    static INLINE void read(auto p, int s, Step& to) {
        U points[4];
        UNROLL for (int l = 0; l < 4; l++) {
            points[l] = p.template entry<8>(IQ2_XXS_GRID.points, 2 + 8 * s, l);
        }
        const U rest = p.word(6 + 8 * s);
        to.scale[0][p.index] = odd(rest >> 28, p.half(0) * 0.125f);
        read_points(IQ2_XXS_GRID, points, packed_signs(rest), p.index, to);
    }
};

// The scales of IQ2_XS and IQ2_S: a nibble for each 16 weights, from this offset on.
INLINE void read_nibble_scales(auto p, int offset, int s, auto& to) {
    const U both = p.word(offset + s / 4 * 4) >> s % 4 * 8;
    UNROLL for (int part = 0; part < 2; part++) {
        to.scale[part][p.index] = odd(both >> 4 * part & 15, p.half(0) * 0.125f);
    }
}

struct IQ2_XS : GridBlocks<GGML_TYPE_IQ2_XS, 74, 2, IntegerStep<7, WIDE_GRID_OFFSET, 2>> {
    static INLINE void read(auto p, int s, Step& to) {
        // Each 16 bits are an index and seven signs.
        const U words[] = {p.word(2 + 8 * s), p.word(6 + 8 * s)};
        U points[4];
        UNROLL for (int l = 0; l < 4; l++) {
            points[l] = p.template entry<9>(IQ2_XS_GRID.points, 2 + 8 * s + l / 2 * 4, l % 2 * 2);
        }
        const U signs = (words[0] >> 9 & 0x007f007f) | (words[1] >> 1 & 0x7f007f00);
        read_nibble_scales(p, 66, s, to);
        read_points(IQ2_XS_GRID, points, with_parity(reordered(signs, 0x03010200)), p.index, to);
    }
};

struct IQ2_S : GridBlocks<GGML_TYPE_IQ2_S, 82, 2, IntegerStep<7, WIDE_GRID_OFFSET, 2>> {
    static constexpr bool JOINS_INDICES = true;
    static INLINE U index(auto p, int s, int l) {
        const U high = p.word(66 + s / 4 * 4) >> s % 4 * 8;
        return byte_of(p.word(2 + 4 * s), l) | (high << (8 - 2 * l) & 0x300);
    }
    static INLINE void read(auto p, int s, Step& to) {
        U points[4];
        UNROLL for (int l = 0; l < 4; l++) points[l] = p.joined_entry(IQ2_S_GRID.points, l);
        read_nibble_scales(p, 74, s, to);
        read_points(IQ2_S_GRID, points, p.word(34 + 4 * s), p.index, to);
    }
};

// Writes the codes of weights 8 l to 8 l + 7 of IQ1_S or IQ1_M. Those are -1, 0 or 1, plus or minus
// an eighth, and the codes count eighths from -9. `lowered` is 0 or 1.
INLINE void read_ternary(auto p, int l, U lowered, auto& to) {
    const U point = p.joined_entry(IQ1_GRID.points, l), raised = (lowered - 1) & 2 * BYTES;
    UNROLL for (int half = 0; half < 2; half++) {
        to.codes[2 * l + half][p.index] = bits(point, 4 * half + 1, 2, 3) | raised;
    }
}

struct IQ1_S : GridBlocks<GGML_TYPE_IQ1_S, 50, 2, IntegerStep<5, 9>> {
    static constexpr bool JOINS_INDICES = true;
    static constexpr int field_size(int offset) { return offset < 2 || offset >= 34 ? 2 : 4; }
    static INLINE U index(auto p, int s, int l) {
        return byte_of(p.word(2 + 4 * s), l) | (p.unsigned_short(34 + 2 * s) >> 3 * l & 7) << 8;
    }
    static INLINE void read(auto p, int s, Step& to) {
        const U rest = p.unsigned_short(34 + 2 * s);
        to.scale[0][p.index] = odd(rest >> 12 & 7, p.half(0) * 0.125f);
        UNROLL for (int l = 0; l < 4; l++) read_ternary(p, l, rest >> 15, to);
    }
};

struct IQ1_M : GridBlocks<GGML_TYPE_IQ1_M, 56, 0, IntegerStep<5, 9, 2>> {
    static constexpr bool JOINS_INDICES = true;
    static constexpr int field_size(int offset) { return offset < 32 ? 4 : 2; }
    static INLINE U index(auto p, int s, int l) {
        return byte_of(p.word(4 * s), l) | (p.unsigned_short(32 + 2 * s) >> 4 * l & 7) << 8;
    }
    // The block's own scale lies in the top nibbles of its last four fields.
    static INLINE F block_scale(auto p) {
        using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
        Halves joined = {};
        UNROLL for (int i = 0; i < 4; i++) {
            joined |= load<Halves>(p.strip.field(48 + 2 * i, 2, p.index * LANES)) >> 12 << 4 * i;
        }
        return halves(reinterpret_cast<const uint8_t*>(&joined));
    }
    static INLINE void read(auto p, int s, Step& to) {
        const U scales = p.unsigned_short(48 + s / 2 * 2) >> s % 2 * 6;
        UNROLL for (int part = 0; part < 2; part++) {
            to.scale[part][p.index] = odd(scales >> 3 * part & 7, block_scale(p) * 0.125f);
        }
        UNROLL for (int l = 0; l < 4; l++) {
            read_ternary(p, l, p.unsigned_short(32 + 2 * s) >> (4 * l + 3) & 1, to);
        }
    }
};

}  // namespace
}  // namespace localspec
