// GpuPrefill leaves large batches to the GPU when a model is partly offloaded.
//
// ggml's scheduler sends a GPU the large operations of the CPU's back end, but never those of
// another device. So we decline every operation of such a batch. The scheduler then gives the GPU
// the norms, whose weights are in the CPU's buffers, and with them the products beside them, for
// which it copies each matrix through `get_tensor`.
#pragma once

#include "ggml-backend.h"

namespace localspec {

struct GpuPrefill {
    // Null if all batches stay on the CPU.
    ggml_backend_dev_t gpu;
    int64_t min_tokens;
    // Whether the model has recurrent layers.
    bool recurrent;

    bool takes(const ggml_tensor* op) const;
};

}  // namespace localspec
