// GraphExecutor runs the ggml graphs of one llama.cpp context.
#pragma once

#include "../cpu/ops/flash_attn.h"
#include "../cpu/ops/mul_mat.h"
#include "hybrid.h"
#include "params.h"
#include "small_ops.h"

namespace localspec {

class GraphExecutor {
  public:
    explicit GraphExecutor(const DeviceParams& given)
        : draft_vocab_(given.draft_vocab),
          vocabulary_size_(given.vocabulary_size),
          fills_cache_(given.fills_cache),
          pool_(given.pool),
          hybrid_(given.hybrid) {}

    static bool supports(const ggml_tensor* op);
    // Brings products of one input together, such as a layer's queries, keys and values, so that
    // they share their barriers. It must be called before the graph's tensors get their memory.
    void reorder(ggml_cgraph* graph) const;
    ggml_status run(ggml_cgraph* graph);

    int threads = 1;
    ggml_abort_callback is_aborted = nullptr;
    void* abort_data = nullptr;

  private:
    ggml_status run_ops(ThreadTeam& team);
    bool is_small(const ggml_tensor* op) const;
    const uint8_t* wanted_bands(const ggml_tensor* op) const;

    const uint8_t* const draft_vocab_;
    const int64_t vocabulary_size_;
    const uint8_t* const fills_cache_;
    ggml_threadpool* const pool_;
    Hybrid* const hybrid_;
    std::vector<ggml_tensor*> ops_;
    MulMatOp mul_mat_{*kernels};
    FlashAttnOp flash_attn_{*kernels};
    SmallOps small_ops_;
};

}  // namespace localspec
