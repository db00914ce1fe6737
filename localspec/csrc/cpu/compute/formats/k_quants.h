// The K formats, whose blocks of 256 weights have a small integer scale for each 16 or 32.
#pragma once

#include "blocks.h"

#ifdef ISA_avx2
#include "zipped_step.h"
#endif

namespace localspec {
namespace {

struct Q2_K : Blocks<GGML_TYPE_Q2_K, 256, 84, 0, IntegerStep<2, 0, 2, true>> {
    static constexpr int field_size(int offset) { return offset < 16 ? 1 : offset < 80 ? 4 : 2; }
    static INLINE void read(auto p, int s, Step& to) {
        UNROLL for (int part = 0; part < 2; part++) {
            const U both = p.signed_byte(2 * s + part);
            to.scale[part][p.index] = p.half(80) * floats(both & 15);
            to.minimum[part][p.index] = p.half(82) * floats(both >> 4 & 15);
        }
        UNROLL for (int j = 0; j < 8; j++) {
            to.codes[j][p.index] = bits(p.word(16 + s / 4 * 32 + 4 * j), s % 4 * 2, 2);
        }
    }
};

#ifdef ISA_avx2
using Q3Step = ZippedStep<4>;
#else
using Q3Step = IntegerStep<3, 4, 2>;
#endif

struct Q3_K : Blocks<GGML_TYPE_Q3_K, 256, 110, 0, Q3Step> {
    static constexpr int ZIPPED = std::is_same_v<Step, IntegerStep<3, 4, 2>> ? 0 : 96;
    static constexpr int field_size(int offset) { return offset < 108 ? 4 : 2; }
    static INLINE void read(auto p, int s, auto& to) {
        const U four =
            bits(p.word(96 + s / 2 % 2 * 4), s / 4 * 4, 4) | bits(p.word(104), s / 2 * 2, 2, 4);
        if constexpr (ZIPPED > 0) {
            to.set_scales(p.half(108), four, s % 2 * 2, 32);
        } else {
            UNROLL for (int part = 0; part < 2; part++) {
                const U scale = four >> (s % 2 * 16 + part * 8) & 63;
                to.scale[part][p.index] = p.half(108) * floats(scale - 32);
            }
        }
        UNROLL for (int j = 0; j < 8; j++) {
            const U low = bits(p.word(32 + s / 4 * 32 + 4 * j), s % 4 * 2, 2);
            to.codes[j][p.index] = low | bits(p.word(4 * j), s, 1, 2);
        }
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
        to.minimum[0][p.index] = p.half(2) * floats(six_bits(p, s, 1));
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

}  // namespace
}  // namespace localspec
