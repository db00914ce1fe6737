// Hybrid runs the recurrent layers of one context of a gated delta net, and lets it verify trees.
//
// Our results for these operations are not ggml's: some are skipped, and one has another layout.
// That is right only for the graph of `build_conv_state` and `build_recurrent_attn`. So every
// operation is inspected as the context is made, and Python drops the context if one is unexpected.
#pragma once

#include <map>
#include <optional>

#include "../cpu/ops/gated_delta_net.h"
#include "../cpu/ops/ssm_conv.h"
#include "tree_attention.h"

namespace localspec {

class Hybrid {
  public:
    // What an operation of a recurrent layer does, in the order of the graph.
    enum class Role {
        NONE,
        // It runs as `SmallOps`, which spares a switch to ggml's back end.
        SMALL,
        JOIN_WINDOW,
        STORE_WINDOW,
        CLEAR_STATE,
        GATHER_STATES,
        // It copies states back into the cache, which ours never leave.
        STORE_STATES,
        CONVOLVE,
        RECUR,
        UNEXPECTED,
    };
    static Role role_of(const ggml_tensor* op);
    static bool runs(const ggml_tensor* op) { return role_of(op) > Role::SMALL; }

    // Says whether the operation is one that the device takes only for a hybrid.
    bool inspect(const ggml_tensor* op);
    // Ends the inspection of a new context, and says whether its graphs were as expected.
    bool start();

    // Must be given each part of a pass that the device runs, before it does.
    void correct_inputs(std::span<ggml_tensor* const> ops);
    // Gives false if the operations come in an unexpected order.
    bool run(ThreadTeam& team, const ggml_tensor* op);

    // The next pass has these trees. They stay for `keep` until another pass begins.
    void begin_trees(Trees trees);
    void end_trees() { verifying_ = false; }
    // Gives false if another pass has run since that of the trees.
    bool keep(int tree, std::span<const int32_t> path);
    void flush();

  private:
    // The rows that a layer joined in a pass of trees, from which the accepted windows are taken.
    struct Windows {
        std::vector<float> numbers;
        std::optional<JoinedRows> rows;
    };

    const Trees& current_trees() const;
    GatedDeltaNetOp& layer_of(const ggml_tensor* states);
    void store_window(ThreadTeam& team, const ggml_tensor* op);
    void gather_states(const ggml_tensor* op);

    bool unexpected_ = false, verifying_ = false;
    Trees trees_;
    // The cell of the pass's first sequence. Those of the others follow it.
    int first_cell_ = -1;
    // By their tensors in llama.cpp's recurrent cache.
    std::map<const ggml_tensor*, GatedDeltaNetOp> layers_;
    std::map<const ggml_tensor*, Windows> windows_;
    TreeAttention attention_;
    std::vector<Scratch> scratch_;
};

}  // namespace localspec
