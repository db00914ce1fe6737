// Norms, sums, rotary embeddings and the like. They are ggml's own code, but run within our team,
// so that a pass is not handed over several times a layer.
#pragma once

#include <memory>
#include <span>

#include "../ops/scratch.h"
#include "host.h"

namespace localspec {

class SmallOps {
  public:
    SmallOps();
    ~SmallOps();

    static bool supports(const ggml_tensor* op);
    // Runs as many of the first `ops` as need no barrier between them, and gives that number. A
    // task takes a slice of the tokens through all of them.
    size_t run(Team& team, std::span<ggml_tensor* const> ops);

  private:
    struct Member;
    std::vector<std::unique_ptr<Member>> members_;
};

}  // namespace localspec
