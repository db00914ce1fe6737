// Trees are the draft trees of one forward pass over a hybrid model.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace localspec {

// Each sequence of the pass has `size` tokens, with parents before their children. A pass whose
// tokens are simply appended has no trees.
struct Trees {
    int size = 0;
    // For each token, its parent's index in its own tree, or -1.
    std::vector<int32_t> parents;

    bool empty() const { return parents.empty(); }
    std::span<const int32_t> parents_in(int tree) const {
        return std::span(parents).subspan(tree * size, size);
    }
    int parent_of(int tree, int token) const {
        return empty() || token <= 0 ? token - 1 : parents[tree * size + token];
    }
};

}  // namespace localspec
