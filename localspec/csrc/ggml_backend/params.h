// The parameters that Python sets for the device. `backend/kernels/__init__.py` declares the same
// structure.
#pragma once

#include <cstdint>

#include "../cpu/compute/interface.h"
#include "ggml.h"
#include "prefill.h"

namespace localspec {

class Hybrid;

// llama.cpp passes none of a model's or context's parameters on to a device. So Python sets these
// for its thread while it loads a model or makes a context. Without them the device accepts
// nothing.
struct DeviceParams {
    // True while weights are being loaded, and false while a context is being made.
    int32_t loading;
    int32_t threads;
    // The context's threads, which ggml's own CPU back end uses too.
    ggml_threadpool* pool;
    // The draft vocabulary, or null: a byte for each band of tokens, nonzero if its logits are
    // wanted.
    const uint8_t* draft_vocab;
    int64_t vocabulary_size;
    // Null, or a byte that is nonzero while a head of one layer only fills its KV cache.
    const uint8_t* fills_cache;
    // Counted during a load: the bytes of the matrices left to the CPU, and of those that we take.
    int64_t offered, taken;
    // Null unless the context leaves its recurrent layers to us.
    Hybrid* hybrid;
    GpuPrefill prefill;
};

inline thread_local DeviceParams* device_params = nullptr;
// Chosen once, before the device is registered.
inline const InstructionSet* kernels = nullptr;

}  // namespace localspec
