// The primitives of `vectors.h` for AVX2, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

namespace localspec {
namespace {

constexpr int PANELS = 1, ROW_GROUP = 4, ACROSS = 2;

INLINE F fma(F a, F b, F c) { return (F)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }
INLINE F halves(const uint8_t* from) { return (F)_mm256_cvtph_ps(load<__m128i>(from)); }

template <class T>
INLINE U widened(const uint8_t* from) {
    if constexpr (sizeof(T) == 2) return (U)_mm256_cvtepu16_epi32(load<__m128i>(from));
    return (U)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}

INLINE U lookup(const uint8_t* table, U nibbles) {
    const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return (U)_mm256_shuffle_epi8(twice, (__m256i)nibbles);
}

INLINE U shuffle(U x, U order) { return (U)_mm256_shuffle_epi8((__m256i)x, (__m256i)order); }

INLINE void transpose(F* m) {
    __m256 pairs[8], fours[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps((__m256)m[i], (__m256)m[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps((__m256)m[i], (__m256)m[i + 1]);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
        const int from = i / 4 * 4 + i / 2 % 2;
        fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        m[i] = (F)_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        m[i + 4] = (F)_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}

INLINE __m256i four_of(const int8_t* bytes) { return _mm256_set1_epi32(load<int32_t>(bytes)); }

// Keeps the compiler from making all the products first, and spilling them.
INLINE void in_order([[maybe_unused]] auto& sum) {
#ifdef __AVX2__
    asm("" : "+x"(sum));
#endif
}

#ifdef ISA_avx_vnni
constexpr int BYTE_BIAS = 128;

template <int N, int BITS, int ROWS>
INLINE void dot(const U (*weights)[PANELS], const int8_t* bytes, int stride,
                U (&sums)[ROWS][PANELS]) {
    UNROLL for (int j = 0; j < N; j++) UNROLL for (int r = 0; r < ROWS; r++) {
        sums[r][0] = (U)_mm256_dpbusd_avx_epi32((__m256i)sums[r][0], (__m256i)weights[j][0],
                                                four_of(bytes + r * stride + 4 * j));
    }
}
#else
constexpr int BYTE_BIAS = 0;

template <int N, int BITS, int ROWS>
INLINE void dot(const U (*weights)[PANELS], const int8_t* bytes, int stride,
                U (&sums)[ROWS][PANELS]) {
    // How many pairs of products a 16-bit sum holds.
    constexpr int RUN = BITS == 8 ? 1 : 128 >> BITS < N ? 128 >> BITS : N;
    UNROLL for (int first = 0; first < N; first += RUN) {
        __m256i parts[ROWS] = {};
        UNROLL for (int j = first; j < first + RUN; j++) UNROLL for (int r = 0; r < ROWS; r++) {
            __m256i weight = (__m256i)weights[j][0], four = four_of(bytes + r * stride + 4 * j);
            if constexpr (BITS == 8) {
                four = _mm256_sign_epi8(four, weight);
                weight = _mm256_abs_epi8(weight);
            }
            parts[r] = _mm256_add_epi16(parts[r], _mm256_maddubs_epi16(weight, four));
            if (RUN > 1) in_order(parts[r]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            sums[r][0] += (U)_mm256_madd_epi16(parts[r], _mm256_set1_epi16(1));
            if (RUN == 1) in_order(sums[r][0]);
        }
    }
}
#endif

}  // namespace
}  // namespace localspec
