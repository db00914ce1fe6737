// These loops reach the roofline's two limits. Each call from `limits.py` is one piece of work.
#include "cpu/compute/vectors.h"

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

// Which access pattern is fastest differs between processors, so there are several to try.
extern "C" uint32_t read_memory(const uint8_t* memory, size_t size, int pattern) {
    constexpr decltype(&read<1, 0>) PATTERNS[] = {read<1, 2048>, read<4, 1024>, read<8, 512>,
                                                  read<8, 0>};
    return PATTERNS[pattern](memory, size);
}

// Returns the number of multiply-adds done, of 4-bit weights with bytes or else of floats.
extern "C" int64_t multiply_add(int64_t rounds, bool integers, const int8_t* bytes) {
    // With VNNI one instruction is a whole dot product, and short chains keep its units full.
    constexpr int CHAINS = 12, N = BYTE_BIAS ? 1 : 8;
    U weight = U{} + bytes[0], dots[CHAINS / PANELS][1][PANELS] = {};
    for (int64_t round = 0; integers && round < rounds * 8 / N; round++) {
        UNROLL for (auto& chain : dots) {
            U weights[N][PANELS];
            UNROLL for (auto& panels : weights) UNROLL for (U& each : panels) {
                // Keeps the compiler from working the products out once for all rounds.
                asm volatile("" : "+" VECTOR_REGISTER(weight));
                each = weight;
            }
            dot<N, 4>(weights, bytes, 0, chain);
        }
    }
    UNROLL for (auto& chain : dots)
        UNROLL for (U sum : chain[0]) asm volatile("" : : VECTOR_REGISTER(sum));
    F sums[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = all(bytes[i]);
    for (int64_t round = 0; !integers && round < rounds * 8; round++) {
        UNROLL for (F& sum : sums) sum = fma((F)weight, (F)weight, sum);
    }
    UNROLL for (F sum : sums) asm volatile("" : : VECTOR_REGISTER(sum));
    return rounds * CHAINS * 8 * LANES * (integers ? 4 : 1);
}
