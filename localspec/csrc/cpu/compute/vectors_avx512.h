// The primitives of `vectors.h` for AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

namespace localspec {
namespace {

constexpr int PANELS = 2, ROW_GROUP = 1, ACROSS = 4, BYTE_BIAS = 128;

INLINE F fma(F a, F b, F c) { return (F)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE F halves(const uint8_t* from) { return (F)_mm512_cvtph_ps(load<__m256i>(from)); }

template <class T>
INLINE U widened(const uint8_t* from) {
    if constexpr (sizeof(T) == 2) return (U)_mm512_cvtepu16_epi32(load<__m256i>(from));
    return (U)_mm512_cvtepi8_epi32(load<__m128i>(from));
}

INLINE U lookup(const uint8_t* table, U nibbles) {
    return (U)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)nibbles);
}

INLINE U shuffle(U x, U order) { return (U)_mm512_shuffle_epi8((__m512i)x, (__m512i)order); }

INLINE void transpose(F* m) {
    const U low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLL for (int round = 0; round < 4; round++) {
        F zipped[16];
        UNROLL for (int i = 0; i < 16; i++) {
            const U order = low + 8 * (i % 2);
            zipped[i] =
                (F)_mm512_permutex2var_ps((__m512)m[i / 2], (__m512i)order, (__m512)m[i / 2 + 8]);
        }
        UNROLL for (int i = 0; i < 16; i++) m[i] = zipped[i];
    }
}

template <int N, int BITS, int ROWS>
INLINE void dot(const U (*weights)[PANELS], const int8_t* bytes, int stride,
                U (&sums)[ROWS][PANELS]) {
    UNROLL for (int j = 0; j < N; j++) UNROLL for (int r = 0; r < ROWS; r++) {
        const __m512i four = _mm512_set1_epi32(load<int32_t>(bytes + r * stride + 4 * j));
        UNROLL for (int p = 0; p < PANELS; p++) {
            sums[r][p] = (U)_mm512_dpbusd_epi32((__m512i)sums[r][p], (__m512i)weights[j][p], four);
        }
    }
}

}  // namespace
}  // namespace localspec
