// The attention kernel, for a few adjacent KV heads and the queries that share each.
//
// Draft trees leave a sequence's KV cells in any order, and a query must give the same bits in
// every order. So values are summed in fixed point: each sum starts at an anchor so large that it
// stays between two powers of two, where floats are evenly spaced and addition is associative. That
// costs no more than an ordinary multiply-add. The anchor depends only on the cells that the query
// sees. For the same reason, threads can sum separate splits of the cells.
#pragma once

#include "kv_reader.h"
#include "softmax.h"

namespace localspec {
namespace {

// The queries in a register tile.
constexpr int GROUP = 6;

// The layout of the scratch buffer, as seen by one split. Scores, queries and sums have a row for
// each query.
struct Workspace {
    int padded, first, end;  // The split has the cells from `first` to `end`, in whole pages.
    size_t stride;
    // For all splits. `masked_peaks` has each head's largest value in each cell after the shared
    // ones, and `peaks` each query's largest in those of them that it sees.
    float *scores, *masked_peaks, *totals, *peaks, *anchors;
    // The split's own. `shared_peaks` has each head's largest value in its shared cells.
    float *queries, *sums, *page, *shared_peaks;
    size_t size = 0;

    INLINE Workspace(const Attention& a, uint8_t* scratch, int split = 0)
        : padded((a.count + PAGE - 1) / PAGE * PAGE), stride(padded + 16) {
        first = padded / PAGE * split / a.splits * PAGE;
        end = smaller(a.count, padded / PAGE * (split + 1) / a.splits * PAGE);
        const auto bytes = [](size_t count) { return (count + 15) / 16 * 64; };
        const auto take = [&](size_t count) {
            float* part = scratch ? reinterpret_cast<float*>(scratch + size) : nullptr;
            size += bytes(count);
            return part;
        };
        const size_t count = a.heads * a.height,
                     page_size = PAGE * larger(a.keys.size, a.values.size);
        scores = take(count * stride);
        masked_peaks = take(size_t(a.heads) * (a.count - a.shared));
        totals = take(count), peaks = take(count), anchors = take(count);
        size += split * (bytes(count * a.keys.size) + bytes(count * a.values.size) +
                         bytes(page_size) + bytes(a.heads));
        queries = take(count * a.keys.size);
        sums = take(count * a.values.size);
        page = take(page_size);
        shared_peaks = take(a.heads);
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
void score(const Attention& a, const Workspace& work) {
    const size_t size = a.keys.size;
    for (int q = 0; q < a.heads * a.height; q++) {
        for (size_t k = 0; k < size; k++)
            work.queries[q * size + k] = a.queries[q].vector[k] * a.scale;
    }
    KVReader<QUANTISED> keys(a, a.keys, work.first);
    for (int first = work.first; first < work.end; first += PAGE) {
        for (int head = 0, q = 0; head < a.heads; head++, q += a.height) {
            keys.transposed(first, head, work.page);
            accumulate<true>({work.queries + q * size, size}, {work.page, PAGE},
                             {work.scores + q * work.stride + first, work.stride}, a.height, size);
        }
    }
}

// The smallest power of two above x.
INLINE float next_power_of_two(float x) {
    const float normal = larger(x, 1e-20f);
    const uint32_t power = load<uint32_t>(&normal) & 0x7f800000;
    return 2 * load<float>(&power);
}

template <bool QUANTISED>
void find_masked_peaks(const Attention& a, const Workspace& work) {
    const KVReader<QUANTISED> values(a, a.values, work.first);
    for (int head = 0; head < a.heads; head++) {
        float* peaks = work.masked_peaks + size_t(head) * (a.count - a.shared);
        for (int c = larger(work.first, a.shared); c < work.end; c++) {
            peaks[c - a.shared] = largest(values.convert(values.at(c, head), work.page));
        }
    }
}

// An anchor needs the largest value, which is known only once all are read. It seldom changes from
// one call to the next, so the last is assumed, and the sums are redone if the anchors were wrong.
INLINE float anchor_of(const Attention& a, const Workspace& work, int q) {
    const float bound = work.totals[q] * larger(work.peaks[q], a.last_peaks[q / a.height]);
    // The middle of a range between two powers of two, with room for rounding.
    return 3 * next_power_of_two(1.01f * bound);
}

// Adds the split's weighted values to the anchors.
template <bool QUANTISED>
void sum_values(const Attention& a, const Workspace& work) {
    const size_t size = a.values.size;
    for (int q = 0; q < a.heads * a.height; q++) {
        const float anchor = work.anchors[q];
        for (size_t k = 0; k < size; k++) work.sums[q * size + k] = anchor;
    }
    KVReader<QUANTISED> values(a, a.values, work.first);
    F peaks[MAX_HEADS] = {};
    for (int first = work.first; first < work.end; first += PAGE) {
        const int count = smaller(PAGE, a.count - first);
        for (int head = 0, q = 0; head < a.heads; head++, q += a.height) {
            F peak = peaks[head];
            for (int c = 0; c < count; c++) {
                const F own = values.convert(values.read(first + c, head), work.page + c * size);
                if (first + c < a.shared) peak = larger(peak, own);
            }
            peaks[head] = peak;
            for (size_t k = 0; k < size; k += PAGE) {
                accumulate<false>({work.scores + q * work.stride + first, work.stride},
                                  {work.page + k, size}, {work.sums + q * size + k, size}, a.height,
                                  count);
            }
        }
    }
    for (int head = 0; head < a.heads; head++) work.shared_peaks[head] = largest(peaks[head]);
}

size_t attention_scratch(const Attention& a) { return Workspace(a, nullptr, a.splits - 1).size; }

void score_split(const Attention& a, uint8_t* scratch, int split) {
    const Workspace work(a, scratch, split);
    a.keys.quantised ? score<true>(a, work) : score<false>(a, work);
    a.values.quantised ? find_masked_peaks<true>(a, work) : find_masked_peaks<false>(a, work);
}

void softmax_query(const Attention& a, uint8_t* scratch, int q) {
    const Workspace work(a, scratch);
    const int masked = a.count - a.shared;
    const float* masked_peaks = work.masked_peaks + size_t(q / a.height) * masked;
    float *scores = work.scores + q * work.stride, peak = 0;
    if (a.cap) soft_cap(scores, work.padded, a.cap);
    for (int c = 0; c < masked; c++) {
        const float bias = a.queries[q].bias[c];
        scores[a.shared + c] = bias == MASKED ? MASKED : scores[a.shared + c] + bias;
        peak = larger(peak, bias == MASKED ? 0 : masked_peaks[c]);
    }
    for (int c = a.count; c < work.padded; c++) scores[c] = MASKED;
    work.peaks[q] = peak;
    work.totals[q] = softmax(scores, work.padded, a.queries[q].sink);
    work.anchors[q] = anchor_of(a, work, q);
}

void sum_split(const Attention& a, uint8_t* scratch, int split) {
    const Workspace work(a, scratch, split);
    a.values.quantised ? sum_values<true>(a, work) : sum_values<false>(a, work);
}

bool revise_anchors(const Attention& a, uint8_t* scratch) {
    const Workspace work(a, scratch);
    for (int head = 0; head < a.heads; head++) a.last_peaks[head] = work.shared_peaks[head];
    for (int split = 1; split < a.splits; split++) {
        const float* peaks = Workspace(a, scratch, split).shared_peaks;
        for (int head = 0; head < a.heads; head++) {
            a.last_peaks[head] = larger(a.last_peaks[head], peaks[head]);
        }
    }
    bool moved = false;
    for (int q = 0; q < a.heads * a.height; q++) {
        const float anchor = anchor_of(a, work, q);
        moved |= anchor != work.anchors[q];
        work.anchors[q] = anchor;
    }
    return moved;
}

// A split's sum minus the anchor is a whole number of fixed-point steps, so adding it is exact.
void write_averages(const Attention& a, uint8_t* scratch) {
    const Workspace work(a, scratch);
    const int size = a.values.size, count = a.heads * a.height;
    for (int split = 1; split < a.splits; split++) {
        const float* sums = Workspace(a, scratch, split).sums;
        for (int q = 0; q < count; q++) {
            const float anchor = work.anchors[q];
            for (int k = q * size; k < (q + 1) * size; k++) work.sums[k] += sums[k] - anchor;
        }
    }
    for (int q = 0; q < count; q++) {
        const float share = 1 / work.totals[q], anchor = work.anchors[q];
        for (int k = 0; k < size; k++)
            a.queries[q].out[k] = (work.sums[q * size + k] - anchor) * share;
    }
}

}  // namespace
}  // namespace localspec
