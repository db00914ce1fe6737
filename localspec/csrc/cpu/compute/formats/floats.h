// The formats whose weights are floats.
#pragma once

#include "blocks.h"

namespace localspec {
namespace {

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

struct F8_E4M3 : Blocks<GGML_TYPE_F8_E4M3, 8, 8, 0, FloatStep> {
    static constexpr bool LOOPED = true;
    static constexpr int field_size(int) { return 1; }
    static INLINE void read(auto p, int, Step& to) {
        UNROLL for (int k = 0; k < 8; k++) {
            const U x = p.signed_byte(k), not_a_number = (U)((x & 127) == 127);
            to.weights[k][p.index] = (F)((U)e4m3(x) | (x & 0x80000000) | not_a_number);
        }
    }
};

}  // namespace
}  // namespace localspec
