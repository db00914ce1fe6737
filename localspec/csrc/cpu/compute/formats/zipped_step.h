// A step for narrow codes with a whole scale for each 16, on AVX2 without VNNI.
//
// That instruction set sums products in the two 16-bit halves of a lane, and a multiplication then
// joins the halves. If each half has its own 16 weights, that multiplication applies both scales.
// A row then needs one sum instead of two, so that rows can go in groups.
#pragma once

#include "blocks.h"

namespace localspec {
namespace {

// 32 weights that are `unit * scale * (code - OFFSET)`, with codes of up to 4 bits.
template <int OFFSET>
struct ZippedStep {
    using Plain = IntegerStep<4, OFFSET, 2>;
    static constexpr int LENGTH = Plain::LENGTH, TILE = Plain::TILE, GROUP = ROW_GROUP;
    static_assert(PANELS == 1);

    struct alignas(16) Activations {
        int8_t bytes[LENGTH];
        float scale;
        uint16_t start[2];  // Less the offset's share of each half.
    };

    U codes[8][PANELS], scales;
    F unit;

    static INLINE Activations prepare(const float* x) {
        const typename Plain::Activations plain = Plain::prepare(x);
        Activations a = {{}, plain.scale, {}};
        for (int half = 0; half < 2; half++) {
            a.start[half] = uint16_t(plain.parts[half].start - ROUNDER_BITS);
            for (int j = 0; j < 8; j++)
                memcpy(a.bytes + 4 * j + 2 * half, plain.bytes + 16 * half + 2 * j, 2);
        }
        return a;
    }

    // The scales are byte `first` of `bytes` and the next, less `bias`.
    INLINE void set_scales(F given_unit, U bytes, int first, short bias) {
        const U both = reordered(bytes, 0x80018000 + first * 0x00010001);
        scales = (U)_mm256_sub_epi16((__m256i)both, _mm256_set1_epi16(bias));
        unit = given_unit;
    }

    template <int ROWS>
    INLINE void add(const Activations* rows, F (*sums)[PANELS]) const {
        __m256i halves[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) halves[r] =
            _mm256_set1_epi32(load<int32_t>(rows[r].start));
        UNROLL for (int j = 0; j < 8; j++) UNROLL for (int r = 0; r < ROWS; r++) {
            const __m256i pairs =
                _mm256_maddubs_epi16((__m256i)codes[j][0], four_of(rows[r].bytes + 4 * j));
            halves[r] = _mm256_add_epi16(halves[r], pairs);
            in_order(halves[r]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            const F dots = floats((U)_mm256_madd_epi16(halves[r], (__m256i)scales));
            sums[r][0] = fma(dots, unit * rows[r].scale, sums[r][0]);
        }
    }
};

}  // namespace
}  // namespace localspec
