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

// Unpacks step `s` of the strip's block.
template <class Type, class Step>
INLINE void read_step(Strip<Type>& strip, int s, Step& step) {
    // Hides that steps read the same words, which GCC would keep and then spill.
    UNROLL for (uint8_t*& part : strip.parts) asm volatile("" : "+r"(part));
    prefetch<Type::SPAN / Step::LENGTH>(strip, s);
    UNROLL for (int p = 0; p < PANELS; p++) Type::read(Panel<Type>{strip, p}, s, step);
}

// The same for an `s` that is no constant, where each step needs code of its own.
template <int S = 0, class Type, class Step>
INLINE void read_any_step(Strip<Type>& strip, int s, Step& step) {
    if constexpr (S + 1 == Type::SPAN / Step::LENGTH) {
        read_step(strip, S, step);
    } else {
        s == S ? read_step(strip, S, step) : read_any_step<S + 1>(strip, s, step);
    }
}

// Unpacks each step of a LOOPED format's block, and gives it to `add`.
template <class Type, class Step = typename Type::Step>
INLINE void loop_steps(const Strip<Type>& strip, const auto& add) {
    constexpr int STEPS = Type::SPAN / Step::LENGTH, SIZE = Strip<Type>::bytes(0);
    // These are all put together first, as a lane that has only just been stored is slow to load.
    U indices[STEPS][PANELS][4];
    if constexpr (Type::JOINS_INDICES) {
        NO_UNROLL for (int s = 0; s < STEPS; s++) {
            UNROLL for (int p = 0; p < PANELS; p++) UNROLL for (int l = 0; l < 4; l++) {
                indices[s][p][l] = Type::index(Panel<Type>{strip, p}, s, l);
            }
        }
    }
    NO_UNROLL for (int s = 0; s < STEPS; s++) {
        UNROLL for (int at = 0; at < SIZE / STEPS; at += LINE) {
            __builtin_prefetch(strip.parts[0] + SIZE + PREFETCH + SIZE / STEPS * s + at);
        }
        Step step;
        UNROLL for (int p = 0; p < PANELS; p++) {
            Type::read(Panel<Type>{strip, p, indices[s][p]}, s, step);
        }
        add(step);
    }
}

// How a tile's rows go through a step. The sums of a row that is ALONE stay in registers. GROUPED
// rows go several at a time, as a row's sum is one long chain of instructions and the processor
// looks too little ahead to overlap many. The last group overlaps the one before it if need be.
enum Rows { ALONE, IN_TURN, GROUPED };

template <class Type, Rows ROWS>
INLINE void multiply_strip(const Product& product, int first) {
    using Step = typename Type::Step;
    constexpr int STEPS = Type::SPAN / Step::LENGTH, GROUP = ROWS == GROUPED ? Step::GROUP : 1;
    static_assert(Step::TILE % GROUP == 0);
    const int height = ROWS == ALONE ? 1 : product.height, outputs = product.matrix.outputs;
    const int slots = (height + GROUP - 1) / GROUP * GROUP;
    Strip<Type> strip(product.matrix, first, 0);
    auto* activations = reinterpret_cast<const typename Step::Activations*>(product.activations);

    F sums[ROWS == ALONE ? 1 : Step::TILE][PANELS];
    for (int r = 0; r < slots; r++) UNROLL for (int p = 0; p < PANELS; p++) sums[r][p] = F{};
    const auto add = [&](const Step& step) __attribute__((always_inline)) {
        int r = 0;
        do {
            const int top = GROUP > 1 ? smaller(r, height - GROUP) : r;
            step.template add<GROUP>(activations + top, sums + r);
        } while ((r += GROUP) < height);
        activations += height;
    };
    for (int left = product.matrix.width / Type::SPAN; left; left--, strip.advance()) {
        if constexpr (Type::LOOPED) {
            loop_steps(strip, add);
        } else if constexpr (ROWS == GROUPED) {
            NO_UNROLL for (int s = 0; s < STEPS; s++) {
                Step step;
                read_any_step(strip, s, step);
                add(step);
            }
        } else {
            UNROLL for (int s = 0; s < STEPS; s++) {
                Step step;
                read_step(strip, s, step);
                add(step);
            }
        }
    }
    for (int r = 0; r < height; r++) {
        float* out = product.out + size_t(product.rows[r]) * outputs + first;
        UNROLL for (int p = 0; p < PANELS; p++) {
            const F sum = sums[r < slots - GROUP ? r : r + slots - height][p];
            const int real = outputs - first - p * LANES;
            if (real >= LANES) {
                store(out + p * LANES, sum);
            } else if (real > 0) {
                memcpy(out + p * LANES, &sum, real * sizeof(float));
            }
        }
    }
}

template <class Type, Rows ROWS>
void multiply_band(const Product& product) {
    NO_UNROLL for (int first = product.first; first < product.first + BAND; first += STRIP) {
        multiply_strip<Type, ROWS>(product, first);
    }
}

template <class Type>
void multiply(const Product& product) {
    if constexpr (!Type::LOOPED) {
        if (product.height == 1) return multiply_band<Type, ALONE>(product);
        // Groups save about a tenth, which the rows that are done twice must not use up.
        if constexpr (constexpr int GROUP = Type::Step::GROUP; GROUP > 1) {
            if ((-product.height & (GROUP - 1)) * 10 <= product.height) {
                return multiply_band<Type, GROUPED>(product);
            }
        }
    }
    multiply_band<Type, IN_TURN>(product);
}

template <class Type, class Step = typename Type::Step>
constexpr Format FORMAT = {Type::TYPE,    Type::SPAN,   Type::SIZE,
                           Step::TILE,    Step::LENGTH, sizeof(typename Step::Activations),
                           pack<Type>,    unpack<Type>, prepare<Type>,
                           multiply<Type>};

}  // namespace
}  // namespace localspec
