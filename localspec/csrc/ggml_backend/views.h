// Views of tensors, and the tensors that hold their data.
#pragma once

#include <string_view>

#include "ggml.h"

namespace localspec {

inline bool computes_nothing(const ggml_tensor* op) {
    return op->op == GGML_OP_NONE || op->op == GGML_OP_RESHAPE || op->op == GGML_OP_VIEW ||
           op->op == GGML_OP_PERMUTE || op->op == GGML_OP_TRANSPOSE;
}

inline const ggml_tensor* whole_of(const ggml_tensor* t) { return t->view_src ? t->view_src : t; }

// Whether it lies in a tensor whose name has this prefix, as each of llama.cpp's caches has.
inline bool is_part_of(const ggml_tensor* t, std::string_view prefix) {
    return std::string_view(whole_of(t)->name).starts_with(prefix);
}

}  // namespace localspec
