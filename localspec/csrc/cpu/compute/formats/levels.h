// The formats whose four bits choose among 16 uneven levels.
#pragma once

#include "blocks.h"

namespace localspec {
namespace {

constexpr Table IQ4_LEVELS({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89,
                            113},
                           BYTE_BIAS);
constexpr Table FP4_LEVELS({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 12);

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

struct NVFP4 : Blocks<GGML_TYPE_NVFP4, 64, 36, 0, IntegerStep<5, 12, 2>> {
    static constexpr int field_size(int offset) { return offset < 4 ? 1 : 4; }
    static INLINE void read(auto p, int s, Step& to) {
        UNROLL for (int part = 0; part < 2; part++) {
            // ggml takes a scale that is not a number for zero.
            const U scale = p.signed_byte(2 * s + part);
            to.scale[part][p.index] = scale == 127 ? F{} : e4m3(scale) * 0.5f;
        }
        UNROLL for (int j = 0; j < 8; j++) {
            const U word = p.word(4 + 16 * s + j / 4 * 8 + j % 2 * 4);
            to.codes[j][p.index] = lookup(FP4_LEVELS.bytes, bits(word, j / 2 % 2 * 4, 4));
        }
    }
};

}  // namespace
}  // namespace localspec
