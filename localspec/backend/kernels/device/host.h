// What the device borrows from ggml's CPU back end: its threads, and its small operations.
#pragma once

#include <functional>

#include "../ops/scratch.h"
#include "../ops/team.h"
#include "ggml.h"

namespace localspec {

// Calls `lead` on this thread, with a team of ggml's own threads. A second pool would fight them
// for the cores wherever a pass goes back and forth between the two devices.
void with_team(int threads, ggml_threadpool* pool, const std::function<void(Team&)>& lead);

// Norms, sums, rotary embeddings and the like. They are ggml's own code, but run within our team, a
// slice of the tokens to each member, so that a pass is not handed over several times a layer.
class SmallOps {
  public:
    static bool supports(const ggml_tensor* op);
    void run(Team& team, ggml_tensor* op);

  private:
    std::vector<Scratch> scratch_;
};

}  // namespace localspec
