// MUL_MAT and MUL_MAT_ID on packed weights. A dense product is the case of a single expert.
#pragma once

#include <span>

#include "matrices.h"
#include "scratch.h"

namespace localspec {

class Products {
  public:
    explicit Products(const InstructionSet& set) : set_(set) {}

    // Given that the weights are packed.
    static bool supports(const ggml_tensor* op);
    // Whether two products can be run together, on one preparation of their input.
    static bool alike(const ggml_tensor* a, const ggml_tensor* b);

    // `ops` are alike. If `wanted` is given, a band whose byte there is 0 yields minus infinity.
    void run(Team& team, std::span<ggml_tensor* const> ops, const uint8_t* wanted = nullptr);

  private:
    // Rows that meet the same matrix: `rows_[first]` on. Their activations lie from `offset` on.
    struct Tile {
        int matrix, first, height;
        size_t offset;
    };

    void sort_rows(std::span<ggml_tensor* const> ops);
    void prepare(Team& team, const ggml_tensor* op, const Format& format);

    const InstructionSet& set_;
    // The rows of the result for each matrix, then all of them in that order.
    std::vector<std::vector<int32_t>> by_matrix_;
    std::vector<int32_t> rows_, bands_;
    std::vector<Tile> tiles_;
    std::vector<Matrices> weights_;
    Scratch activations_;
};

}  // namespace localspec
