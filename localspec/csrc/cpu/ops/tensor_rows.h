// Access to the rows of a ggml tensor of any strides.
#pragma once

#include <cstdint>

#include "ggml.h"

namespace localspec {

template <class T>
T* row_of(const ggml_tensor* t, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    auto* bytes = static_cast<uint8_t*>(t->data);
    return reinterpret_cast<T*>(bytes + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3]);
}

}  // namespace localspec
