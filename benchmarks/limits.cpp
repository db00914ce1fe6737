// The machine's two limits, for `limits.py`. Each function is one thread's share of the work.
#include "compute/vectors.h"

#ifdef __x86_64__
#define VECTOR_REGISTER "v"
#else
#define VECTOR_REGISTER "w"
#endif

using namespace localspec;

namespace {

template <int STREAMS, int AHEAD>
uint32_t read(const uint8_t* memory, size_t size) {
    U sum = {};
    for (size_t at = 0; at < size / STREAMS; at += 64) {
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            const uint8_t* line = memory + stream * (size / STREAMS) + at;
            if (AHEAD) __builtin_prefetch(line + AHEAD);
            UNROLL for (size_t part = 0; part < 64; part += sizeof(U)) sum += load<U>(line + part);
        }
    }
    return sum[0] + sum[LANES - 1];
}

}  // namespace

// Which way of reading is fastest differs between processors, so there are several to try.
extern "C" uint32_t read_memory(const uint8_t* memory, size_t size, int way) {
    constexpr decltype(&read<1, 0>) WAYS[] = {read<1, 2048>, read<4, 1024>, read<8, 512>, read<8, 0>};
    return WAYS[way](memory, size);
}

// Gives the number of multiply-adds done, of 4-bit weights with bytes or else of floats.
extern "C" int64_t multiply_add(int64_t rounds, bool integers, const int8_t* bytes) {
    U weights[8];
    F sums[12];
    UNROLL for (int i = 0; i < 8; i++) weights[i] = U{} + bytes[i];
    UNROLL for (int i = 0; i < 12; i++) sums[i] = all(bytes[i]);
    for (int64_t round = 0; integers && round < rounds; round++) {
        UNROLL for (int i = 0; i < 12; i++) {
            // Keeps the compiler from working the products out once for all rounds.
            UNROLL for (U& weight : weights) asm volatile("" : "+" VECTOR_REGISTER(weight));
            const U sum = dot<8, 4>(weights, bytes, 0);
            asm volatile("" : : VECTOR_REGISTER(sum));
        }
    }
    for (int64_t round = 0; !integers && round < rounds * 8; round++) {
        UNROLL for (F& sum : sums) sum = fma((F)weights[0], (F)weights[1], sum);
    }
    UNROLL for (F sum : sums) asm volatile("" : : VECTOR_REGISTER(sum));
    return rounds * 12 * 8 * LANES * (integers ? 4 : 1);
}
