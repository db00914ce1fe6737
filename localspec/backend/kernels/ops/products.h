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
    // Whether two products can be run together: they have one input, which they tile alike.
    bool alike(const ggml_tensor* a, const ggml_tensor* b) const;

    // `ops` are alike. If `wanted` is given, a band whose byte there is 0 yields minus infinity.
    void run(Team& team, std::span<ggml_tensor* const> ops, const uint8_t* wanted = nullptr);

  private:
    // Rows that meet the same matrix: `rows_[first]` on. Their activations lie from `offset` on.
    struct Tile {
        int matrix, first, height;
        size_t offset;
    };

    void sort_rows(std::span<ggml_tensor* const> ops);
    void prepare(Team& team, const ggml_tensor* op);
    uint8_t* activations(const Format* format, const Tile& tile);

    const InstructionSet& set_;
    // The rows of the result for each matrix, then all of them in that order.
    std::vector<std::vector<int32_t>> by_matrix_;
    std::vector<int32_t> rows_, bands_;
    std::vector<Tile> tiles_;
    std::vector<Matrices> weights_;
    // The input is prepared once for each of the weights' formats, into `prepared_size_` bytes.
    std::vector<const Format*> formats_;
    size_t prepared_size_ = 0;
    Scratch activations_;
};

}  // namespace localspec
