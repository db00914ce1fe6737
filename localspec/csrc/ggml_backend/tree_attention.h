// TreeAttention makes the attention layers of a hybrid model treat a chain of tokens as a tree.
//
// `split_equal` would give each branch of a real tree a pass of its own. So llama.cpp is given a
// chain, and this corrects the positions and the mask that it has made for that. Afterwards the
// accepted keys and values move to the chain's first cells, whose positions they have.
#pragma once

#include "../cpu/ops/trees.h"
#include "ggml.h"

namespace localspec {

class TreeAttention {
  public:
    // The most tokens in a pass, since a token's ancestors are the bits of one number.
    static constexpr size_t MAX_TOKENS = 64;

    // Whether the operation needs no correction, or one that this can make.
    static bool understands(const ggml_tensor* op);

    void start_pass();
    // Must see the operations of a pass in their order, each before it runs.
    void correct_inputs(const ggml_tensor* op, const Trees& trees);
    void keep(int first_token, std::span<const int32_t> path) const;

  private:
    static void correct_positions(const ggml_tensor* rope, const Trees& trees);
    void correct_mask(const ggml_tensor* attention, const Trees& trees) const;

    // The keys and values of each layer, and the cell of each token in all of them.
    std::vector<const ggml_tensor*> caches_;
    std::vector<int64_t> cells_;
    const ggml_tensor* corrected_mask_ = nullptr;
};

}  // namespace localspec
