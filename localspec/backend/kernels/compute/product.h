// The one matrix kernel. It unpacks each step of a strip once, and then runs down the rows, so a
// row's arithmetic is the same whichever rows are beside it.
#pragma once

#include "packing.h"

namespace localspec {
namespace {

// Far enough ahead to cover the memory's latency, and beyond the largest strip of blocks.
#ifndef PF
#define PF 8192
#endif
#ifndef PL
#define PL 2
#endif
constexpr int PREFETCH = PF, LINE = 64;

template <class Type>
void prepare(const float* row, int count, int height, uint8_t* to) {
    using Step = typename Type::Step;
    auto* steps = reinterpret_cast<typename Step::Activations*>(to);
    for (int k = 0; k < count; k += Step::LENGTH, steps += height) *steps = Step::prepare(row + k);
}

// ALONE is for a single row, whose sums can then stay in registers.
template <class Type, bool ALONE>
INLINE void multiply_strip(const Product& product, int first) {
    using Step = typename Type::Step;
    constexpr int STEPS = Type::SPAN / Step::LENGTH, STEP_BYTES = Type::SIZE * STRIP / STEPS;
    const int height = ALONE ? 1 : product.height;
    const uint8_t* blocks = product.band + blocks_at<Type>(product.width, first, 0);
    auto* activations = reinterpret_cast<const typename Step::Activations*>(product.activations);

    F sums[ALONE ? 1 : Step::TILE][PANELS];
    for (int r = 0; r < height; r++) UNROLL for (int p = 0; p < PANELS; p++) sums[r][p] = F{};
    for (int left = product.width / Type::SPAN; left; left--, blocks += Type::SIZE * STRIP) {
        UNROLL for (int s = 0; s < STEPS; s++, activations += height) {
            UNROLL for (int at = 0; at < STEP_BYTES; at += LINE) {
                __builtin_prefetch(blocks + PREFETCH + s * STEP_BYTES + at, 0, PL);
            }
            // Hides that the steps read the same words, which GCC would keep and then spill.
            asm("" : "+r"(blocks));
            Step steps[PANELS];
            UNROLL for (int p = 0; p < PANELS; p++) Type::read({blocks, p * LANES}, s, steps[p]);
            for (int r = 0; r < height; r++) {
                F added[PANELS];
                UNROLL for (int p = 0; p < PANELS; p++) added[p] = steps[p].add(activations[r], sums[r][p]);
                UNROLL for (int p = 0; p < PANELS; p++) sums[r][p] = added[p];
            }
        }
    }
    for (int r = 0; r < height; r++) {
        float* out = product.out + product.rows[r] * product.stride + first;
        UNROLL for (int p = 0; p < PANELS; p++) {
            const F sum = sums[r][p];
            const int real = product.outputs - first - p * LANES;
            if (real >= LANES) {
                store(out + p * LANES, sum);
            } else if (real > 0) {
                memcpy(out + p * LANES, &sum, real * sizeof(float));
            }
        }
    }
}

template <class Type>
void multiply(const Product& product) {
    for (int first = 0; first < product.outputs; first += STRIP) {
        if (product.height == 1) {
            multiply_strip<Type, true>(product, first);
        } else {
            multiply_strip<Type, false>(product, first);
        }
    }
}

template <class Type, class Step = typename Type::Step>
constexpr Format FORMAT = {Type::TYPE, Type::SPAN, Type::SIZE, Step::TILE, Step::LENGTH,
    sizeof(typename Step::Activations), pack<Type>, unpack<Type>, prepare<Type>, multiply<Type>};

}  // namespace
}  // namespace localspec
