// How to unpack each of ggml's weight formats. A format has blocks of SPAN weights in SIZE bytes,
// and its `read` unpacks step `s` of a block. Numbers passed to the `Panel` p are offsets in ggml's
// block.
#pragma once

#include "microkernel.h"
#include "packing.h"

namespace localspec {
namespace {

constexpr uint32_t BYTES = 0x01010101;

// `count` bits of each byte, moved from bit `from` to bit `to`.
INLINE U bits(U x, int from, int count, int to = 0) {
    return (from > to ? x >> (from - to) : x << (to - from)) & (((1u << count) - 1) << to) * BYTES;
}

// Weights 4 j to 4 j + 3 of 32, where 16 bytes hold the first half low and the second half high.
INLINE U nibbles(auto p, int offset, int j) {
    return bits(p.word(offset + j % 4 * 4), j / 4 * 4, 4);
}

// A table for `lookup`, with `bias` added to each value.
struct Table {
    uint8_t bytes[16];
    constexpr Table(const int (&values)[16], int bias) : bytes{} {
        for (int i = 0; i < 16; i++) bytes[i] = uint8_t(values[i] + bias);
    }
};

constexpr Table IQ4_LEVELS({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89,
                            113},
                           BYTE_BIAS);
constexpr Table FP4_LEVELS({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 12);

// A block that opens with HEAD bytes of 16-bit fields.
template <ggml_type TYPE_, int SPAN_, int SIZE_, int HEAD, class Step_>
struct Blocks {
    using Step = Step_;
    static constexpr ggml_type TYPE = TYPE_;
    static constexpr int SPAN = SPAN_, SIZE = SIZE_;
    static constexpr int field_size(int offset) { return offset < HEAD ? 2 : 4; }
};

struct Q4_0 : Blocks<GGML_TYPE_Q4_0, 32, 18, 2, IntegerStep<4, 8>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) to.codes[j][p.index] = nibbles(p, 2, j);
    }
};

struct Q5_0 : Blocks<GGML_TYPE_Q5_0, 32, 22, 2, IntegerStep<5, 16>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) {
            // The multiplication spreads four neighbouring bits over four bytes.
            const U fifth = (p.word(2) >> 4 * j & 15) * 0x02040810 & 16 * BYTES;
            to.codes[j][p.index] = nibbles(p, 6, j) | fifth;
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

// Q4_K, and Q5_K, which has 32 bytes of fifth bits before the rest.
template <ggml_type TYPE, int BITS, int LOW = BITS == 4 ? 16 : 48>
struct WithMinima : Blocks<TYPE, 256, LOW + 128, 4, IntegerStep<BITS, 0, 1, true>> {
    static INLINE U six_bits(auto p, int s, int which) {
        const U first = p.word(4 + 4 * which);
        if (s < 4) return first >> 8 * s & 63;
        return (p.word(12) >> (s % 4 * 8 + 4 * which) & 15) | (first >> (s % 4 * 8 + 2) & 48);
    }
    static INLINE void read(auto p, int s, IntegerStep<BITS, 0, 1, true>& to) {
        to.scale[0][p.index] = p.half(0) * floats(six_bits(p, s, 0));
        to.minimum[p.index] = p.half(2) * floats(six_bits(p, s, 1));
        // Where `dot` takes whole unsigned bytes, high nibbles can stay where they are.
        const int raised = BYTE_BIAS && BITS == 4 ? s % 2 * 4 : 0;
        if (raised) to.scale[0][p.index] *= 1.0f / 16;
        UNROLL for (int j = 0; j < 8; j++) {
            to.codes[j][p.index] = bits(p.word(LOW + s / 2 * 32 + 4 * j), s % 2 * 4, 4, raised);
            if constexpr (BITS == 5) to.codes[j][p.index] |= bits(p.word(16 + 4 * j), s, 1, 4);
        }
    }
};
using Q4_K = WithMinima<GGML_TYPE_Q4_K, 4>;
using Q5_K = WithMinima<GGML_TYPE_Q5_K, 5>;

struct Q6_K : Blocks<GGML_TYPE_Q6_K, 256, 210, 0, IntegerStep<6, 32, 2>> {
    static constexpr int field_size(int offset) { return offset < 192 ? 4 : offset < 208 ? 1 : 2; }
    static INLINE void read(auto p, int s, Step& to) {
        UNROLL for (int part = 0; part < 2; part++) {
            to.scale[part][p.index] = p.half(208) * floats(p.signed_byte(192 + 2 * s + part));
        }
        UNROLL for (int j = 0; j < 8; j++) {
            const U low = bits(p.word(s / 4 * 64 + s % 2 * 32 + 4 * j), s % 4 / 2 * 4, 4);
            to.codes[j][p.index] = low | bits(p.word(128 + s / 4 * 32 + 4 * j), s % 4 * 2, 2, 4);
        }
    }
};

struct IQ4_NL : Blocks<GGML_TYPE_IQ4_NL, 32, 18, 2, IntegerStep<8, BYTE_BIAS>> {
    static INLINE void read(auto p, int, Step& to) {
        to.scale[0][p.index] = p.half(0);
        UNROLL for (int j = 0; j < 8; j++) to.codes[j][p.index] =
            lookup(IQ4_LEVELS.bytes, nibbles(p, 2, j));
    }
};

struct IQ4_XS : Blocks<GGML_TYPE_IQ4_XS, 256, 136, 4, IntegerStep<8, BYTE_BIAS>> {
    static INLINE void read(auto p, int s, Step& to) {
        const U scale = (p.word(4) >> 4 * s & 15) | (p.unsigned_short(2) >> 2 * s & 3) << 4;
        to.scale[0][p.index] = p.half(0) * floats(scale - 32);
        UNROLL for (int j = 0; j < 8; j++) {
            to.codes[j][p.index] = lookup(IQ4_LEVELS.bytes, nibbles(p, 8 + 16 * s, j));
        }
    }
};

struct MXFP4 : Blocks<GGML_TYPE_MXFP4, 32, 17, 0, IntegerStep<5, 12>> {
    static constexpr int field_size(int offset) { return offset ? 4 : 1; }
    static INLINE void read(auto p, int, Step& to) {
        // The levels are doubled, so the scale is 2^(exponent - 128).
        to.scale[0][p.index] = (F)((p.signed_byte(0) & 0xff) << 23) * 0.5f;
        UNROLL for (int j = 0; j < 8; j++) to.codes[j][p.index] =
            lookup(FP4_LEVELS.bytes, nibbles(p, 1, j));
    }
};

struct F16 : Blocks<GGML_TYPE_F16, 8, 16, 16, FloatStep> {
    static INLINE void read(auto p, int, Step& to) {
        UNROLL for (int k = 0; k < 8; k++) to.weights[k][p.index] = p.half(2 * k);
    }
};

struct BF16 : Blocks<GGML_TYPE_BF16, 8, 16, 0, FloatStep> {
    static INLINE void read(auto p, int, Step& to) {
        UNROLL for (int k = 0; k < 8; k += 2) {
            to.weights[k][p.index] = (F)(p.word(2 * k) << 16);
            to.weights[k + 1][p.index] = (F)(p.word(2 * k) & 0xffff0000);
        }
    }
};

// The routers of mixtures of experts are F32, and their choices must not depend on other rows.
struct F32 : Blocks<GGML_TYPE_F32, 8, 32, 0, FloatStep> {
    static INLINE void read(auto p, int, Step& to) {
        UNROLL for (int k = 0; k < 8; k++) to.weights[k][p.index] = (F)p.word(4 * k);
    }
};

}  // namespace
}  // namespace localspec
