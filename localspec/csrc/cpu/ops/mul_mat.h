// The MUL_MAT and MUL_MAT_ID operations on packed weights. A dense product counts as one expert.
#pragma once

#include <span>

#include "packed_tensor.h"
#include "scratch.h"

namespace localspec {

class MulMatOp {
  public:
    explicit MulMatOp(const InstructionSet& isa) : isa_(isa) {}

    // Assumes that the weights are packed.
    static bool supports(const ggml_tensor* op);
    // Whether two products can be run together: they have one input, which they tile alike.
    bool alike(const ggml_tensor* a, const ggml_tensor* b) const;

    // `ops` are alike. If `wanted` is given, a band whose byte there is 0 yields minus infinity.
    void run(ThreadTeam& team, std::span<ggml_tensor* const> ops, const uint8_t* wanted = nullptr);

  private:
    // Rows that are multiplied by the same matrix, from `rows_[first]` on. Their activations start
    // at `offset`.
    struct RowTile {
        int matrix, first, height;
        size_t offset;
    };

    void sort_rows(std::span<ggml_tensor* const> ops);
    void prepare(ThreadTeam& team, const ggml_tensor* op);
    uint8_t* activations(const Format* format, const RowTile& tile);

    const InstructionSet& isa_;
    // The rows of the result for each matrix, then all of them in that order.
    std::vector<std::vector<int32_t>> by_matrix_;
    std::vector<int32_t> rows_, bands_;
    std::vector<RowTile> tiles_;
    // The first tile of each group, and then the end. A task multiplies one band by one group. All
    // of an expert's tiles are a group, so the expert is read from memory once. A dense matrix is
    // wider, and there it is a single tile's activations that are kept in the cache.
    std::vector<int> groups_;
    std::vector<PackedTensor> weights_;
    // The input is prepared once for each of the weights' formats, into `prepared_size_` bytes.
    std::vector<const Format*> formats_;
    size_t prepared_size_ = 0;
    Scratch activations_;
};

}  // namespace localspec
