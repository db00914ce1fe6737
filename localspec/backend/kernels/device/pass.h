// Runs a context's graphs.
#pragma once

#include "../ops/attentions.h"
#include "../ops/products.h"
#include "settings.h"
#include "small_ops.h"

namespace localspec {

class Pass {
  public:
    explicit Pass(const Settings& given)
        : shortlist_(given.shortlist), vocabulary_size_(given.vocabulary_size), pool_(given.pool) {}

    static bool supports(const ggml_tensor* op);
    // Brings products of one input together, such as a layer's queries, keys and values, so that
    // they share their barriers. It must be called before the graph's tensors get their memory.
    void reorder(ggml_cgraph* graph) const;
    ggml_status run(ggml_cgraph* graph);

    int threads = 1;
    ggml_abort_callback is_aborted = nullptr;
    void* abort_data = nullptr;

  private:
    ggml_status lead(Team& team);
    const uint8_t* wanted_bands(const ggml_tensor* op) const;

    const uint8_t* const shortlist_;
    const int64_t vocabulary_size_;
    ggml_threadpool* const pool_;
    std::vector<ggml_tensor*> ops_;
    Products products_{*kernels};
    Attentions attentions_{*kernels};
    SmallOps small_ops_;
};

}  // namespace localspec
