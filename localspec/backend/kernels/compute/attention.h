// Attention for a few neighbouring heads of the cache, and the queries that share each.
//
// Trees leave a text's cells in any order, and a query must give the same bits in all of them. So
// values are summed in fixed point: each sum starts at an anchor so large that it stays between two
// powers of two, where floats are evenly spaced and addition is associative. That costs no more
// than an ordinary multiply-add. The anchor depends only on the cells that the query sees.
#pragma once

#include "cells.h"
#include "softmax.h"

namespace localspec {
namespace {

// The queries in a register tile.
constexpr int GROUP = 6;

// The parts of the scratch memory. Scores, queries and sums have a row for each query.
struct Desk {
    int padded;
    size_t stride;
    float *scores, *queries, *sums, *page, *peaks;
    size_t size = 0;

    Desk(const Attention& a, uint8_t* scratch)
        : padded((a.count + PAGE - 1) / PAGE * PAGE), stride(padded + 16) {
        const auto take = [&](size_t count) {
            float* part = scratch ? reinterpret_cast<float*>(scratch + size) : nullptr;
            size += (count + 15) / 16 * 64;
            return part;
        };
        scores = take(a.heads * a.height * stride);
        queries = take(a.heads * a.height * a.keys.size);
        sums = take(a.heads * a.height * a.values.size);
        page = take(PAGE * larger(a.keys.size, a.values.size));
        peaks = take(a.count - a.shared);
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

template <bool QUANTISED>
void score(const Attention& a, const Desk& desk) {
    const size_t size = a.keys.size;
    for (int q = 0; q < a.heads * a.height; q++) {
        for (size_t k = 0; k < size; k++)
            desk.queries[q * size + k] = a.queries[q].vector[k] * a.scale;
    }
    Cells<QUANTISED> keys(a, a.keys);
    for (int first = 0; first < a.count; first += PAGE) {
        for (int head = 0, q = 0; head < a.heads; head++, q += a.height) {
            keys.transposed(first, head, desk.page);
            accumulate<true>({desk.queries + q * size, size}, {desk.page, PAGE},
                             {desk.scores + q * desk.stride + first, desk.stride}, a.height, size);
        }
    }
}

// The power of two above x.
INLINE float ceiling(float x) {
    const float normal = larger(x, 1e-20f);
    const uint32_t power = load<uint32_t>(&normal) & 0x7f800000;
    return 2 * load<float>(&power);
}

// Gives each query's total weight, and the largest value in the cells that only some queries see.
template <bool QUANTISED>
void weigh_cells(const Attention& a, const Desk& desk, float* totals, float* peaks) {
    const Cells<QUANTISED> values(a, a.values);
    const int masked = a.count - a.shared;
    for (int q = 0; q < a.heads * a.height; q++) {
        for (int c = 0; q % a.height == 0 && c < masked; c++) {
            desk.peaks[c] =
                largest(values.convert(values.at(a.shared + c, q / a.height), desk.page));
        }
        float* scores = desk.scores + q * desk.stride;
        if (a.cap) soften(scores, desk.padded, a.cap);
        peaks[q] = 0;
        for (int c = 0; c < masked; c++) {
            const float bias = a.queries[q].bias[c];
            scores[a.shared + c] = bias == MASKED ? MASKED : scores[a.shared + c] + bias;
            peaks[q] = larger(peaks[q], bias == MASKED ? 0 : desk.peaks[c]);
        }
        for (int c = a.count; c < desk.padded; c++) scores[c] = MASKED;
        totals[q] = weigh(scores, desk.padded, a.queries[q].sink);
    }
}

// Adds the weighted values to the sums, and gives each head's largest in the shared cells.
template <bool QUANTISED>
void sum_values(const Attention& a, const Desk& desk, float* shared_peaks) {
    const size_t size = a.values.size;
    Cells<QUANTISED> values(a, a.values);
    F peaks[MOST_HEADS] = {};
    for (int first = 0; first < a.count; first += PAGE) {
        const int count = smaller(PAGE, a.count - first);
        for (int head = 0, q = 0; head < a.heads; head++, q += a.height) {
            F peak = peaks[head];
            for (int c = 0; c < count; c++) {
                const F own = values.convert(values.read(first + c, head), desk.page + c * size);
                if (first + c < a.shared) peak = larger(peak, own);
            }
            peaks[head] = peak;
            for (size_t k = 0; k < size; k += PAGE) {
                accumulate<false>({desk.scores + q * desk.stride + first, desk.stride},
                                  {desk.page + k, size}, {desk.sums + q * size + k, size}, a.height,
                                  count);
            }
        }
    }
    for (int head = 0; head < a.heads; head++) shared_peaks[head] = largest(peaks[head]);
}

// An anchor needs the largest value, which is known only once all are read. It seldom changes from
// one call to the next, so the last is assumed, and the sums are redone if the anchors were wrong.
template <bool QUANTISED>
void average_values(const Attention& a, const Desk& desk) {
    const int size = a.values.size, count = a.heads * a.height;
    float totals[MOST_QUERIES], peaks[MOST_QUERIES], anchors[MOST_QUERIES] = {};
    weigh_cells<QUANTISED>(a, desk, totals, peaks);
    const auto anchors_move = [&] {
        bool moved = false;
        for (int q = 0; q < count; q++) {
            const float bound = totals[q] * larger(peaks[q], a.last_peaks[q / a.height]);
            // The middle of a range between two powers of two, with room for rounding.
            const float anchor = 3 * ceiling(1.01f * bound);
            moved |= anchor != anchors[q];
            anchors[q] = anchor;
        }
        return moved;
    };
    for (int tries = 0; tries < 2 && anchors_move(); tries++) {
        for (int q = 0; q < count; q++) {
            for (int k = 0; k < size; k++) desk.sums[q * size + k] = anchors[q];
        }
        sum_values<QUANTISED>(a, desk, a.last_peaks);
    }
    for (int q = 0; q < count; q++) {
        const float share = 1 / totals[q], anchor = anchors[q];
        for (int k = 0; k < size; k++)
            a.queries[q].out[k] = (desk.sums[q * size + k] - anchor) * share;
    }
}

size_t attention_scratch(const Attention& a) { return Desk(a, nullptr).size; }

void attend(const Attention& a, uint8_t* scratch) {
    const Desk desk(a, scratch);
    a.keys.quantised ? score<true>(a, desk) : score<false>(a, desk);
    a.values.quantised ? average_values<true>(a, desk) : average_values<false>(a, desk);
}

}  // namespace
}  // namespace localspec
