// Attention for the queries that share one head of the cache.
//
// Trees leave a text's cells in any order, and a query must give the same bits in all of them. So
// values are summed in fixed point: each sum starts at an anchor so large that it stays between two
// powers of two, where floats are evenly spaced and addition is associative. The anchor depends
// only on the cells that the query sees. This costs no more than an ordinary multiply-add.
#pragma once

#include "interface.h"
#include "softmax.h"

namespace localspec {
namespace {

// Cells are converted to floats a page at a time, and then meet up to GROUP queries in registers.
constexpr int PAGE = ACROSS * LANES, GROUP = 6;
// A head's cells lie too far apart for the processor's own prefetching.
#ifndef CA
#define CA 16
#endif
constexpr int CELLS_AHEAD = CA;

INLINE int cell_bytes(const Cache& cache) { return cache.quantised ? cache.size / 32 * 34 : cache.size * 2; }

template <bool QUANTISED>
INLINE F numbers(const uint8_t* cell, int first) {
    if constexpr (!QUANTISED) return halves(cell + 2 * first);
    const uint8_t* block = cell + first / 32 * 34;
    return floats(widened<int8_t>(block + 2 + first % 32)) * halves(block)[0];
}

// The parts of the scratch memory.
struct Desk {
    int padded;
    size_t stride;
    float *scores, *queries, *page, *peaks, *sums;
    uint8_t* values;
    size_t size = 0;

    Desk(const Attention& a, uint8_t* scratch)
        : padded((a.count + PAGE - 1) / PAGE * PAGE), stride(padded + 16) {
        const auto take = [&](size_t count) {
            float* part = scratch ? reinterpret_cast<float*>(scratch + size) : nullptr;
            size += (count + 15) / 16 * 64;
            return part;
        };
        scores = take(a.height * stride);
        queries = take(a.height * a.keys.size);
        page = take(PAGE * larger(a.keys.size, a.values.size));
        peaks = take(a.count - a.shared);
        sums = take(a.height * a.values.size);
        values = reinterpret_cast<uint8_t*>(take(size_t(a.count) * cell_bytes(a.values) / 4));
    }
};

struct Matrix {
    float* data;
    size_t stride;
};

// c += a b, for HEIGHT rows of a and PAGE columns of b. With FRESH, c starts from zero.
template <bool FRESH, int HEIGHT = GROUP>
INLINE void accumulate(Matrix a, Matrix b, Matrix c, int height, int depth) {
    for (; height >= HEIGHT; height -= HEIGHT) {
        F sums[HEIGHT][ACROSS];
        UNROLL for (int r = 0; r < HEIGHT; r++) UNROLL for (int v = 0; v < ACROSS; v++) {
            sums[r][v] = FRESH ? F{} : load<F>(c.data + r * c.stride + v * LANES);
        }
        for (int k = 0; k < depth; k++) {
            UNROLL for (int r = 0; r < HEIGHT; r++) UNROLL for (int v = 0; v < ACROSS; v++) {
                const F column = load<F>(b.data + k * b.stride + v * LANES);
                sums[r][v] = fma(all(a.data[r * a.stride + k]), column, sums[r][v]);
            }
        }
        UNROLL for (int r = 0; r < HEIGHT; r++) UNROLL for (int v = 0; v < ACROSS; v++) {
            store(c.data + r * c.stride + v * LANES, sums[r][v]);
        }
        a.data += HEIGHT * a.stride, c.data += HEIGHT * c.stride;
    }
    if constexpr (HEIGHT > 1) accumulate<FRESH, HEIGHT - 1>(a, b, c, height, depth);
}

// Cells past the end repeat the last one.
INLINE const uint8_t* cell_at(const Attention& a, const Cache& cache, int index) {
    return cache.data + a.cells[smaller(index, a.count - 1)] * cache.stride;
}

INLINE void prefetch_cell(const Attention& a, const Cache& cache, int index) {
    const uint8_t* cell = cell_at(a, cache, index);
    for (int at = 0; at < cell_bytes(cache); at += 64) __builtin_prefetch(cell + at, 0, 2);
}

template <bool QUANTISED>
void score(const Attention& a, const Desk& desk) {
    const int size = a.keys.size;
    for (int q = 0; q < a.height; q++) {
        for (int k = 0; k < size; k++) desk.queries[q * size + k] = a.queries[q].vector[k] * a.scale;
    }
    for (int first = 0; first < desk.padded; first += PAGE) {
        for (int column = 0; column < smaller(PAGE, a.count - first); column += LANES) {
            const uint8_t* cells[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                cells[lane] = cell_at(a, a.keys, first + column + lane);
                prefetch_cell(a, a.keys, first + column + lane + CELLS_AHEAD);
            }
            for (int k = 0; k < size; k += LANES) {
                F square[LANES];
                UNROLL for (int i = 0; i < LANES; i++) square[i] = numbers<QUANTISED>(cells[i], k);
                transpose(square);
                UNROLL for (int i = 0; i < LANES; i++) store(desk.page + (k + i) * PAGE + column, square[i]);
            }
        }
        accumulate<true>({desk.queries, size_t(size)}, {desk.page, PAGE}, {desk.scores + first, desk.stride}, a.height, size);
    }
}

// Copies the values side by side, as in the cache they would evict each other. Gives the largest
// magnitude in the shared cells, and leaves that of each other cell in `peaks`.
template <bool QUANTISED>
float gather(const Attention& a, const Desk& desk) {
    const size_t bytes = cell_bytes(a.values);
    F shared = {};
    for (int c = 0; c < a.count; c++) {
        prefetch_cell(a, a.values, c + CELLS_AHEAD);
        const uint8_t* cell = cell_at(a, a.values, c);
        F peak = {};
        for (int k = 0; k < a.values.size; k += HEAD_MULTIPLE) {
            constexpr int PIECE = QUANTISED ? HEAD_MULTIPLE / 32 * 34 : HEAD_MULTIPLE * 2;
            const int at = k / HEAD_MULTIPLE * PIECE;
            memcpy(desk.values + c * bytes + at, cell + at, PIECE);
            UNROLL for (int i = 0; i < HEAD_MULTIPLE; i += LANES) {
                peak = larger(peak, magnitude(numbers<QUANTISED>(cell + at, i)));
            }
        }
        if (c < a.shared) {
            shared = larger(shared, peak);
        } else {
            desk.peaks[c - a.shared] = largest(peak);
        }
    }
    return largest(shared);
}

template <bool QUANTISED>
void sum_values(const Attention& a, const Desk& desk) {
    const size_t bytes = cell_bytes(a.values), size = a.values.size;
    for (int first = 0; first < a.count; first += PAGE) {
        const int count = smaller(PAGE, a.count - first);
        for (size_t k = 0; k < size; k += HEAD_MULTIPLE) {
            const uint8_t* cell = desk.values + first * bytes + k * bytes / size;
            for (int c = 0; c < count; c++, cell += bytes) {
                UNROLL for (int i = 0; i < HEAD_MULTIPLE; i += LANES) {
                    store(desk.page + c * HEAD_MULTIPLE + i, numbers<QUANTISED>(cell, i));
                }
            }
            for (int i = 0; i < HEAD_MULTIPLE; i += PAGE) {
                accumulate<false>({desk.scores + first, desk.stride}, {desk.page + i, HEAD_MULTIPLE}, {desk.sums + k + i, size}, a.height, count);
            }
        }
    }
}

// The middle of a range between two powers of two that holds it plus or minus `bound`.
INLINE float anchor_for(float bound) {
    const float roomy = larger(1.25f * bound, 1e-20f);
    const uint32_t power = load<uint32_t>(&roomy) & 0x7f800000;
    return 6 * load<float>(&power);
}

size_t attention_scratch(const Attention& a) { return Desk(a, nullptr).size; }

void attend(const Attention& a, uint8_t* scratch) {
    const Desk desk(a, scratch);
    const int size = a.values.size;
    a.keys.quantised ? score<true>(a, desk) : score<false>(a, desk);
    const float shared_peak = a.values.quantised ? gather<true>(a, desk) : gather<false>(a, desk);
    float totals[MOST_QUERIES], anchors[MOST_QUERIES];
    for (int q = 0; q < a.height; q++) {
        float* scores = desk.scores + q * desk.stride;
        if (a.cap) soften(scores, desk.padded, a.cap);
        float peak = shared_peak;
        for (int c = 0; c < a.count - a.shared; c++) {
            const float bias = a.queries[q].bias[c];
            scores[a.shared + c] = bias == MASKED ? MASKED : scores[a.shared + c] + bias;
            peak = larger(peak, bias == MASKED ? 0 : desk.peaks[c]);
        }
        for (int c = a.count; c < desk.padded; c++) scores[c] = MASKED;
        totals[q] = weigh(scores, desk.padded, a.queries[q].sink);
        anchors[q] = anchor_for(totals[q] * peak);
        for (int k = 0; k < size; k++) desk.sums[q * size + k] = anchors[q];
    }
    a.values.quantised ? sum_values<true>(a, desk) : sum_values<false>(a, desk);
    for (int q = 0; q < a.height; q++) {
        const float share = 1 / totals[q], anchor = anchors[q];
        for (int k = 0; k < size; k++) a.queries[q].out[k] = (desk.sums[q * size + k] - anchor) * share;
    }
}

}  // namespace
}  // namespace localspec
