// The recurrence of a gated delta net, for one head.
//
// A token turns the state S into decay * S + correction * key^T, where the correction is
// beta * (value - decay * S * key), and its output is the new S * query. Tokens are taken one at a
// time: the chunked form would round differently for each shape of batch.
//
// The rows of S do not depend on each other. So a few of them at a time go through all the tokens,
// and the state is read from memory once.
#pragma once

#include "interface.h"
#include "vectors.h"

namespace localspec {
namespace {

// Each row has two sums, and all sums fill whole transpositions.
constexpr int STATE_ROWS = LANES == 16 ? 8 : 4;
static_assert(STATE_ROWS <= MAX_STATE_ROWS);

// Writes each row's dot product with `a`, and after those each row's with `b`.
INLINE void dot_state_rows(const float* rows, int size, const float* a, const float* b,
                           float* totals) {
    F sums[2 * STATE_ROWS] = {};
    for (int i = 0; i < size; i += LANES) {
        const F first = load<F>(a + i), second = load<F>(b + i);
        UNROLL for (int r = 0; r < STATE_ROWS; r++) {
            const F row = load<F>(rows + r * size + i);
            sums[r] = fma(row, first, sums[r]);
            sums[STATE_ROWS + r] = fma(row, second, sums[STATE_ROWS + r]);
        }
    }
    UNROLL for (int group = 0; group < 2 * STATE_ROWS; group += LANES) {
        F* lanes = sums + group;
        transpose(lanes);
        UNROLL for (int half = LANES / 2; half; half /= 2) {
            UNROLL for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
        }
        store(totals + group, lanes[0]);
    }
}

INLINE void update_state_rows(const float* from, float* to, int size, float decay, const float* key,
                              const float* corrections) {
    F correction[STATE_ROWS];
    UNROLL for (int r = 0; r < STATE_ROWS; r++) correction[r] = all(corrections[r]);
    for (int i = 0; i < size; i += LANES) {
        const F keys = load<F>(key + i);
        UNROLL for (int r = 0; r < STATE_ROWS; r++) {
            const int at = r * size + i;
            store(to + at, fma(correction[r], keys, load<F>(from + at) * all(decay)));
        }
    }
}

INLINE float dot_floats(const float* a, const float* b, int size) {
    F sum = {};
    for (int i = 0; i < size; i += LANES) sum = fma(load<F>(a + i), load<F>(b + i), sum);
    float total = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    return total;
}

void apply_delta_rule(float* state, int size, DeltaToken* tokens, int count, float* scratch) {
    const float scale = 1 / __builtin_sqrtf(float(size));
    for (DeltaToken* token = tokens; token < tokens + count; token++) {
        if (token->query) token->overlap = dot_floats(token->key, token->query, size);
    }
    for (int first = 0; first < size; first += STATE_ROWS) {
        const auto rows_in = [&](int slot) {
            return slot == IN_PLACE ? state + first * size : scratch + slot * STATE_ROWS * size;
        };
        for (const DeltaToken* token = tokens; token < tokens + count; token++) {
            float corrections[STATE_ROWS], totals[2 * STATE_ROWS];
            if (token->query) {
                dot_state_rows(rows_in(token->from), size, token->key, token->query, totals);
                UNROLL for (int r = 0; r < STATE_ROWS; r++) {
                    const float recalled = token->decay * totals[r];
                    corrections[r] = token->beta * (token->value[first + r] - recalled);
                    token->out[first + r] = scale * (token->decay * totals[STATE_ROWS + r] +
                                                     corrections[r] * token->overlap);
                }
                if (token->correction)
                    memcpy(token->correction + first, corrections, sizeof corrections);
            } else {
                memcpy(corrections, token->correction + first, sizeof corrections);
            }
            if (token->to == NOT_KEPT) continue;
            update_state_rows(rows_in(token->from), rows_in(token->to), size, token->decay,
                              token->key, corrections);
        }
    }
}

}  // namespace
}  // namespace localspec
