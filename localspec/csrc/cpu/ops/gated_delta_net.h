// The GATED_DELTA_NET operation of one layer, which works in place on the cached states.
//
// A tree leaves the state as it is. Each token's key, correction and decay are recorded instead,
// which take 1/64 of a state. The accepted tokens are replayed from those at the start of the next
// pass, while the state is in the processor's cache anyway.
#pragma once

#include "../compute/interface.h"
#include "scratch.h"
#include "thread_team.h"
#include "trees.h"

namespace localspec {

class GatedDeltaNetOp {
  public:
    // `states` has a row for each cell of llama.cpp's recurrent cache.
    GatedDeltaNetOp(const InstructionSet& isa, const ggml_tensor* states)
        : isa_(isa), states_(states), records_(states->ne[1]) {}

    static bool supports(const ggml_tensor* op);
    // The sequences' states are in the cells from `first_cell` on. `scratch` is grown as needed.
    void run(ThreadTeam& team, const ggml_tensor* op, int first_cell, const Trees& trees,
             std::vector<Scratch>& scratch);
    // Names the tokens of the cell's last tree that are accepted.
    void accept(int cell, std::span<const int32_t> path);
    // Replays all accepted tokens now, so that the cache has the true states.
    void flush();

  private:
    struct Record {
        // By token and head: the key, the correction and the decay.
        std::vector<float> numbers;
        std::vector<int32_t> accepted;
    };

    float* recorded(Record& record, int token, int head) const;
    DeltaToken replay_of(Record& record, int token, int head) const;
    float* state_of(int cell, int head) const;

    const InstructionSet& isa_;
    const ggml_tensor* const states_;
    int size_ = 0, heads_ = 0;
    std::vector<Record> records_;
};

}  // namespace localspec
