// The ggml buffer type that holds packed weights.
//
// They are not host memory to ggml, so it never reads them itself. If a model uses a packed tensor
// in a way that we do not support, ggml asks for a copy and gets the original bytes.
#pragma once

#include "ggml-backend.h"

namespace localspec {

ggml_backend_buffer_type_t weights_type(ggml_backend_dev_t device);

// Whether the tensor, or that of which it is a view, lies in such a buffer.
bool in_weights_buffer(const ggml_tensor* tensor);
bool is_weights_type(ggml_backend_buffer_type_t type);

// How many threads unpack the copies that ggml asks for on this thread.
inline thread_local int unpacking_threads = 1;

// Declares that the next data that this thread sets for the tensor of this name is mapped from a
// file.
void expect_from_file(const char* name);

}  // namespace localspec
