// How Python steers the device. `__init__.py` declares the same structure.
#pragma once

#include <cstdint>

#include "../compute/interface.h"
#include "ggml.h"
#include "prefill.h"

namespace localspec {

// llama.cpp passes nothing of a model's or context's parameters on to a device. So Python puts
// these in force on its thread while it opens one. Without them the device takes nothing.
struct Settings {
    // Whether weights are being loaded, as against a context being made.
    int32_t loading;
    int32_t threads;
    // The context's threads, which ggml's own CPU back end uses too.
    ggml_threadpool* pool;
    // For a draft, a byte for each band of the vocabulary: whether its logits are wanted.
    const uint8_t* shortlist;
    int64_t vocabulary_size;
    // Counted during a load: the bytes of the matrices left to the CPU, and of those that we take.
    int64_t offered, taken;
    GpuPrefill prefill;
};

inline thread_local Settings* settings = nullptr;
// Chosen once, before the device is registered.
inline const InstructionSet* kernels = nullptr;

}  // namespace localspec
