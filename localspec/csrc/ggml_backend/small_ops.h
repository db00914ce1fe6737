// SmallOps runs norms, sums, RoPE and the like. They are ggml's own code, but run on our thread
// team, so that a forward pass does not switch back ends several times in each layer.
#pragma once

#include <memory>
#include <span>

#include "../cpu/ops/scratch.h"
#include "cpu_graph.h"

namespace localspec {

class SmallOps {
  public:
    SmallOps();
    ~SmallOps();

    static bool supports(const ggml_tensor* op);
    // Runs as many of the first `ops` as need no barrier between them, and returns that number.
    // Each task takes a slice of the tokens through all of them.
    size_t run(ThreadTeam& team, std::span<ggml_tensor* const> ops);

  private:
    struct ThreadState;
    std::vector<std::unique_ptr<ThreadState>> thread_states_;
};

}  // namespace localspec
