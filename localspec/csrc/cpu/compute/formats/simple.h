// The formats whose blocks have one scale, or one for each part.
#pragma once

#include "blocks.h"

namespace localspec {
namespace {

struct Q4_0 : Blocks<GGML_TYPE_Q4_0, 32, 18, 2, IntegerStep<4, 8>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) to.codes[j][p.index] = nibbles(p, 2, j);
    }
};

struct Q4_1 : Blocks<GGML_TYPE_Q4_1, 32, 20, 4, IntegerStep<4, 0, 1, true>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        to.minimum[0][p.index] = -p.half(2);
        UNROLL for (int j = 0; j < 8; j++) to.codes[j][p.index] = nibbles(p, 4, j);
    }
};

struct Q5_0 : Blocks<GGML_TYPE_Q5_0, 32, 22, 2, IntegerStep<5, 16>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) {
            to.codes[j][p.index] = nibbles(p, 6, j) | flags(p.word(2), j) << 4;
        }
    }
};

struct Q5_1 : Blocks<GGML_TYPE_Q5_1, 32, 24, 4, IntegerStep<5, 0, 1, true>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        to.minimum[0][p.index] = -p.half(2);
        UNROLL for (int j = 0; j < 8; j++) {
            to.codes[j][p.index] = nibbles(p, 8, j) | flags(p.word(4), j) << 4;
        }
    }
};

struct Q8_0 : Blocks<GGML_TYPE_Q8_0, 32, 34, 2, IntegerStep<8, BYTE_BIAS>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) to.codes[j][p.index] =
            p.word(2 + 4 * j) ^ BYTE_BIAS * BYTES;
    }
};

// A weight is 1 or -1.
struct Q1_0 : Blocks<GGML_TYPE_Q1_0, 128, 18, 2, IntegerStep<2, 1, 1, false, 8>> {
    static constexpr bool LOOPED = true;
    static INLINE void read(auto p, int s, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) to.codes[j][p.index] = bits(p.word(2 + 4 * s), j, 1, 1);
    }
};

// Q2_0, TQ2_0 and TQ1_0 hold ternary weights.
struct Q2_0 : Blocks<GGML_TYPE_Q2_0, 64, 18, 2, IntegerStep<2, 1, 1, false, 4>> {
    static INLINE void read(auto p, int s, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) {
            to.codes[j][p.index] = bits(p.word(2 + 8 * s + j / 4 * 4), j % 4 * 2, 2);
        }
    }
};

struct TQ2_0 : Blocks<GGML_TYPE_TQ2_0, 256, 66, 0, IntegerStep<2, 1>> {
    static constexpr bool LOOPED = true;
    static constexpr int field_size(int offset) { return offset < 64 ? 4 : 2; }
    static INLINE void read(auto p, int s, Step& to) {
        to.scale[0][p.index] = p.half(64);
        UNROLL for (int j = 0; j < 8; j++) {
            to.codes[j][p.index] = bits(p.word(s / 4 * 32 + 4 * j), s % 4 * 2, 2);
        }
    }
};

// A byte is a fraction with five digits in base 3. Runs of 32, 16 and 4 bytes each give all their
// first digits, then all their second ones, and so on.
struct TQ1_0 : Blocks<GGML_TYPE_TQ1_0, 256, 54, 0, IntegerStep<2, 1>> {
    static constexpr bool LOOPED = true;
    static constexpr int field_size(int offset) { return offset < 52 ? 4 : 2; }
    static INLINE U digits(U x, int place) {
        using Pairs = uint16_t __attribute__((vector_size(4 * LANES)));
        static constexpr uint16_t POWERS[] = {1, 3, 9, 27, 81};
        const Pairs low = (Pairs)x * POWERS[place] & 255, high = ((Pairs)x >> 8) * POWERS[place];
        return (U)(low * 3 >> 8 | ((high & 255) * 3 & 0x300));
    }
    static INLINE void read(auto p, int s, Step& to) {
        to.scale[0][p.index] = p.half(52);
        UNROLL for (int j = 0; j < 8; j++) {
            const bool last = s == 7 && j >= 4;
            const int offset = s < 5 ? 4 * j : last ? 48 : 32 + j % 4 * 4;
            const int place = s < 5 ? s : last ? j % 4 : 2 * (s - 5) + j / 4;
            to.codes[j][p.index] = digits(p.word(offset), place);
        }
    }
};

}  // namespace
}  // namespace localspec
