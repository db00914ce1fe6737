#include "prefill.h"

#include <cstring>

#include "buffers.h"
#include "ggml-backend-impl.h"

namespace localspec {
namespace {

bool is_weight(const ggml_tensor* tensor) {
    return tensor->buffer && tensor->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// An operation's own shape does not distinguish tokens from heads, so this follows its activations
// back to a tensor whose shape does. It returns 0 for data from the KV cache.
int64_t tokens_of(const ggml_tensor* op) {
    while (const ggml_tensor* first = op->src[0]) {
        if (op->op == GGML_OP_MUL_MAT_ID) return op->ne[2];
        const bool multiplies = op->op == GGML_OP_MUL_MAT;
        if ((multiplies || op->op == GGML_OP_GET_ROWS) && is_weight(first)) return op->ne[1];
        op = multiplies || op->op == GGML_OP_CONCAT ? op->src[1] : first;
    }
    return op->flags & GGML_TENSOR_FLAG_INPUT ? op->ne[1] : 0;
}

}  // namespace

bool GpuPrefill::takes(const ggml_tensor* op) const {
    // A view must stay with the device that holds its data.
    const bool is_view = op->view_src && op->op != GGML_OP_SET_ROWS;
    if (!gpu || !op->src[0] || is_view || tokens_of(op) < min_tokens) return false;
    // This one lies between two operations on the CPU's recurrent state, and would go with those.
    if (recurrent && strstr(op->src[0]->name, ".attn_qkv.")) return false;
    // A product that the GPU refuses would be unpacked for the CPU's slower kernels.
    return !in_weights_buffer(op->src[0]) ||
           (gpu->iface.supports_op(gpu, op) && gpu->iface.offload_op &&
            gpu->iface.offload_op(gpu, op));
}

}  // namespace localspec
