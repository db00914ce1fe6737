// KVReader converts the KV cache to floats, a page of cells at a time.
#pragma once

#include "interface.h"
#include "vectors.h"

namespace localspec {
namespace {

constexpr int PAGE = ACROSS * LANES;

// Callers go through the pages in order, and through the heads within each page.
//
// One head's cells lie too far apart for the hardware to prefetch. So each read also prefetches
// part of a later page, in memory order.
template <bool QUANTISED>
class KVReader {
  public:
    INLINE KVReader(const Attention& a, const KVView& cache, int first)
        : cache_(cache),
          cells_(a.cells),
          last_(a.count - 1),
          heads_(a.heads),
          ahead_(first + larger(PAGE, 32)) {}

    static INLINE F numbers(const uint8_t* cell, int first) {
        if constexpr (!QUANTISED) return halves(cell + 2 * first);
        const uint8_t* block = cell + first / 32 * 34;
        return floats(widened<int8_t>(block + 2 + first % 32)) * halves(block)[0];
    }

    // Cells past the end repeat the last one.
    INLINE const uint8_t* at(int index, int head) const {
        return cache_.data + cells_[smaller(index, last_)] * cache_.cell_stride +
               head * cache_.head_stride;
    }

    INLINE const uint8_t* read(int index, int head) {
        const uint8_t* later = at(ahead_, ahead_head_);
        const int bytes = QUANTISED ? cache_.size / 32 * 34 : cache_.size * 2;
        for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(later + offset, 0, 2);
        if (++ahead_head_ == heads_) ahead_head_ = 0, ahead_++;
        return at(index, head);
    }

    // Writes a row of PAGE cells for each of the head's dimensions.
    INLINE void transposed(int first, int head, float* page) {
        for (int column = 0; column < PAGE && first + column <= last_; column += LANES) {
            const uint8_t* cells[LANES];
            for (int lane = 0; lane < LANES; lane++)
                cells[lane] = read(first + column + lane, head);
            for (int k = 0; k < cache_.size; k += LANES) {
                F square[LANES];
                UNROLL for (int i = 0; i < LANES; i++) square[i] = numbers(cells[i], k);
                transpose(square);
                UNROLL for (int i = 0; i < LANES; i++)
                    store(page + (k + i) * PAGE + column, square[i]);
            }
        }
    }

    // Writes one cell as a row of floats, and returns each lane's largest magnitude.
    INLINE F convert(const uint8_t* cell, float* row) const {
        F peak = {};
        for (int k = 0; k < cache_.size; k += HEAD_MULTIPLE) {
            UNROLL for (int i = 0; i < HEAD_MULTIPLE; i += LANES) {
                const F part = numbers(cell + (QUANTISED ? k / 32 * 34 : k * 2), i);
                peak = larger(peak, magnitude(part));
                store(row + k + i, part);
            }
        }
        return peak;
    }

  private:
    const KVView cache_;
    const int32_t* const cells_;
    const int last_, heads_;
    int ahead_, ahead_head_ = 0;
};

}  // namespace
}  // namespace localspec
