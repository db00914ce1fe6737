// Vector types, and the primitives that differ between instruction sets.
//
// Each set's header defines:
//   fma, halves, widened<T>   a fused multiply-add, and loads of LANES narrow numbers
//   lookup                    a 16-entry table for every byte
//   shuffle                   the same, where the table is the 16 bytes of a vector around it
//   transpose                 a LANES by LANES transposition
//   dot<N, BITS>              adds to each row's and panel's sums the dot products of N vectors of
//                             weights, four bytes a lane, with 4 N signed bytes of that row
//   ROW_GROUP                 how many rows it pays to give `dot` at once: a power of two
//   BYTE_BIAS                 what `dot` wants added to a weight of 8 bits; narrower are unsigned
//   PANELS, ACROSS            how many vectors wide a product's and attention's register tiles are
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define UNROLL  // GCC cannot unroll a loop with checks in its condition, and warns.
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace localspec {
namespace {

#if defined(ISA_avx512_vnni)
constexpr int LANES = 16;
#elif defined(ISA_neon_dot)
constexpr int LANES = 4;
#else
constexpr int LANES = 8;
#endif

using F = float __attribute__((vector_size(4 * LANES)));
using I = int32_t __attribute__((vector_size(4 * LANES)));
using U = uint32_t __attribute__((vector_size(4 * LANES)));
using B = uint8_t __attribute__((vector_size(4 * LANES)));

template <class T>
INLINE T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    memcpy(to, &value, sizeof value);
}

INLINE F all(float x) { return x - F{}; }
INLINE F floats(U x) { return __builtin_convertvector((I)x, F); }
INLINE F magnitude(F x) { return (F)((U)x & 0x7fffffff); }

template <class T>
INLINE T larger(T a, T b) {
    return a > b ? a : b;
}

template <class T>
INLINE T smaller(T a, T b) {
    return a < b ? a : b;
}

INLINE float largest(F x) {
    float most = x[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) most = larger(most, x[lane]);
    return most;
}

template <int BITS, int... LANE>
INLINE U gather(const uint32_t* table, const uint8_t* indices,
                std::integer_sequence<int, LANE...>) {
    using Index = std::conditional_t<BITS == 8, uint8_t, uint16_t>;
    return U{table[load<Index>(indices + 4 * LANE) & ((1 << BITS) - 1)]...};
}

// Each lane's entry of a table, for indices of BITS bits that lie 4 bytes apart. x86's own gather
// is slower on AMD's processors, and far slower on those of Intel's that have the microcode against
// Downfall.
template <int BITS>
INLINE U gather(const uint32_t* table, const uint8_t* indices) {
    return gather<BITS>(table, indices, std::make_integer_sequence<int, LANES>());
}

// 1.5 * 2^23. Floats near it are one apart, so adding to its bits adds to its value, and adding a
// float to it rounds that to a whole number.
constexpr float ROUNDER = 12582912.0f;
constexpr uint32_t ROUNDER_BITS = 0x4b400000;

}  // namespace
}  // namespace localspec

#if defined(ISA_avx512_vnni)
#include "vectors_avx512.h"
#elif defined(ISA_neon_dot)
#include "vectors_neon.h"
#else
#include "vectors_avx2.h"
#endif
