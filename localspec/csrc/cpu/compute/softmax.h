// A softmax whose result does not depend on the order of the KV cells.
#pragma once

#include "vectors.h"

namespace localspec {
namespace {

constexpr float MASKED = -__builtin_inff();
// Weights below e^-40 count as none, which also keeps denormal numbers out of the sums.
constexpr float NEGLIGIBLE = -40;

// e^x for x <= 0, as a power of two times a Taylor series.
INLINE F exponential(F x) {
    x = x < NEGLIGIBLE ? all(NEGLIGIBLE) : x;
    const F power = fma(x, all(1.44269504f), all(ROUNDER));
    const F rest = fma(power - ROUNDER, all(-0.693147181f), x);
    F sum = all(1.0f / 720);
    constexpr float TERMS[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    UNROLL for (const float term : TERMS) sum = fma(sum, rest, all(term));
    return sum * (F)(((U)power + 127) << 23);
}

// Replaces each score by `cap * tanh(score / cap)`.
INLINE void soft_cap(float* scores, int count, float cap) {
    for (int c = 0; c < count; c += LANES) {
        const F x = load<F>(scores + c), e = exponential(magnitude(x) * (-2 / cap));
        const F softened = cap * (1 - e) / (1 + e);
        store(scores + c, x < 0 ? -softened : softened);
    }
}

// Replaces scores by weights of at most 1, and returns their total, including the sink's weight.
//
// The total is summed in integers. Each weight has its last bit set, so that its product with a
// value never lies half-way between two steps of the fixed-point sums in `attention.h`.
INLINE float softmax(float* scores, int count, float sink) {
    F peaks = all(larger(sink, -1e30f));
    for (int c = 0; c < count; c += LANES) peaks = larger(load<F>(scores + c), peaks);
    const float peak = largest(peaks);
    for (int c = 0; c < count; c += LANES) {
        const F x = load<F>(scores + c) - peak;
        store(scores + c, x < NEGLIGIBLE ? U{} : (U)exponential(x) | 1);
    }
    constexpr float ONE = 1 << 30;
    int64_t total = 0;
    for (int c = 0; c < count; c++) total += int32_t(smaller(scores[c] * ONE, ONE));
    return total / ONE + exponential(all(sink - peak))[0];
}

}  // namespace
}  // namespace localspec
