// Stands in for the compiler's header: SIMDe's portable versions of x86's instructions.
#pragma once

// Unrolled and inlined, these take minutes to compile.
#undef UNROLL
#define UNROLL
#define SIMDE_NO_INLINE

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <cmath>
#include <cstring>

// SIMDe rounds twice in a fused multiply-add, and attention's sums need it to round once.
template <class Vector>
inline Vector fused(Vector a, Vector b, Vector c) {
    for (size_t lane = 0; lane < sizeof a / sizeof(float); lane++)
        c[lane] = std::fma(a[lane], b[lane], c[lane]);
    return c;
}
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps fused
#define _mm512_fmadd_ps fused

// Debian's SIMDe lacks these. Each is one that it has under another name, or on two halves.
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// GCC must see the callee to inline it, so it cannot be an ordinary argument.
template <class Result, auto CONVERT, class Input>
inline Result by_halves(Input input) {
    Result result;
    for (size_t half = 0; half < 2; half++) {
        simde__m128i part = {};
        memcpy(&part, reinterpret_cast<char*>(&input) + half * sizeof input / 2, sizeof input / 2);
        const auto wide = CONVERT(part);
        memcpy(reinterpret_cast<char*>(&result) + half * sizeof wide, &wide, sizeof wide);
    }
    return result;
}
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtph_ps(x) by_halves<simde__m512, simde_mm256_cvtph_ps>(x)
#define _mm512_cvtepu16_epi32(x) by_halves<simde__m512i, simde_mm256_cvtepu16_epi32>(x)
#define _mm512_cvtepi8_epi32(x) by_halves<simde__m512i, simde_mm256_cvtepi8_epi32>(x)
