// The primitives of `vectors.h` for Arm NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

namespace localspec {
namespace {

constexpr int PANELS = 2, ROW_GROUP = 1, ACROSS = 4, BYTE_BIAS = 0;

INLINE F fma(F a, F b, F c) { return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE F halves(const uint8_t* from) { return (F)vcvt_f32_f16(load<float16x4_t>(from)); }

template <class T>
INLINE U widened(const uint8_t* from) {
    if constexpr (sizeof(T) == 2) return (U)vmovl_u16(load<uint16x4_t>(from));
    return (U)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

INLINE U lookup(const uint8_t* table, U nibbles) {
    return (U)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}

INLINE U shuffle(U x, U order) { return (U)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)order); }

INLINE void transpose(F* m) {
    UNROLL for (int round = 0; round < 2; round++) {
        const float32x4x2_t even = vzipq_f32((float32x4_t)m[0], (float32x4_t)m[2]);
        const float32x4x2_t odd = vzipq_f32((float32x4_t)m[1], (float32x4_t)m[3]);
        UNROLL for (int i = 0; i < 2; i++) m[i] = (F)even.val[i], m[i + 2] = (F)odd.val[i];
    }
}

template <int N, int BITS, int ROWS>
INLINE void dot(const U (*weights)[PANELS], const int8_t* bytes, int stride,
                U (&sums)[ROWS][PANELS]) {
    UNROLL for (int j = 0; j < N; j += 4) UNROLL for (int r = 0; r < ROWS; r++) {
        const int8x16_t sixteen = vld1q_s8(bytes + r * stride + 4 * j);
        UNROLL for (int p = 0; p < PANELS; p++) {
            int32x4_t sum =
                vdotq_laneq_s32((int32x4_t)sums[r][p], (int8x16_t)weights[j][p], sixteen, 0);
            sum = vdotq_laneq_s32(sum, (int8x16_t)weights[j + 1][p], sixteen, 1);
            sum = vdotq_laneq_s32(sum, (int8x16_t)weights[j + 2][p], sixteen, 2);
            sums[r][p] = (U)vdotq_laneq_s32(sum, (int8x16_t)weights[j + 3][p], sixteen, 3);
        }
    }
}

}  // namespace
}  // namespace localspec
