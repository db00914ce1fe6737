// The matrix multiplication kernel. It unpacks each step of a strip once and applies it to every
// activation row, so a row's result does not depend on the other rows in the batch.
#pragma once

#include "packing.h"

namespace localspec {
namespace {

// How far each plane is prefetched beyond the next block, in bytes.
constexpr int PREFETCH = 1024, LINE = 64;

template <class Type>
void prepare(const float* row, int count, int height, uint8_t* to) {
    using Step = typename Type::Step;
    auto* steps = reinterpret_cast<typename Step::Activations*>(to);
    for (int k = 0; k < count; k += Step::LENGTH, steps += height) *steps = Step::prepare(row + k);
}

// Spreads a block's prefetches over its steps, since a burst of them would stall the processor.
template <int STEPS, class Type>
INLINE void prefetch(const Strip<Type>& strip, int step) {
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
        const int bytes = strip.bytes(plane), lines = (bytes + LINE - 1) / LINE;
        UNROLL for (int line = lines * step / STEPS; line < lines * (step + 1) / STEPS; line++) {
            __builtin_prefetch(strip.parts[plane] + bytes + PREFETCH + line * LINE);
        }
    }
}

// ALONE is for a single row, whose sums can then stay in registers.
template <class Type, bool ALONE>
INLINE void multiply_strip(const Product& product, int first) {
    using Step = typename Type::Step;
    constexpr int STEPS = Type::SPAN / Step::LENGTH;
    const int height = ALONE ? 1 : product.height, outputs = product.matrix.outputs;
    Strip<Type> strip(product.matrix, first, 0);
    auto* activations = reinterpret_cast<const typename Step::Activations*>(product.activations);

    F sums[ALONE ? 1 : Step::TILE][PANELS];
    for (int r = 0; r < height; r++) UNROLL for (int p = 0; p < PANELS; p++) sums[r][p] = F{};
    for (int left = product.matrix.width / Type::SPAN; left; left--, strip.advance()) {
        UNROLL for (int s = 0; s < STEPS; s++, activations += height) {
            // Hides that steps read the same words, which GCC would keep and then spill.
            UNROLL for (uint8_t*& part : strip.parts) asm volatile("" : "+r"(part));
            prefetch<STEPS>(strip, s);
            Step step;
            UNROLL for (int p = 0; p < PANELS; p++) Type::read(Panel<Type>{strip, p}, s, step);
            for (int r = 0; r < height; r++) step.add(activations[r], sums[r]);
        }
    }
    for (int r = 0; r < height; r++) {
        float* out = product.out + size_t(product.rows[r]) * outputs + first;
        UNROLL for (int p = 0; p < PANELS; p++) {
            const F sum = sums[r][p];
            const int real = outputs - first - p * LANES;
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
    for (int first = product.first; first < product.first + BAND; first += STRIP) {
        if (product.height == 1) {
            multiply_strip<Type, true>(product, first);
        } else {
            multiply_strip<Type, false>(product, first);
        }
    }
}

template <class Type, class Step = typename Type::Step>
constexpr Format FORMAT = {Type::TYPE,    Type::SPAN,   Type::SIZE,
                           Step::TILE,    Step::LENGTH, sizeof(typename Step::Activations),
                           pack<Type>,    unpack<Type>, prepare<Type>,
                           multiply<Type>};

}  // namespace
}  // namespace localspec
