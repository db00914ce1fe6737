#include "pass.h"

#include <new>
#include <string_view>

#include "buffers.h"

namespace localspec {
namespace {

bool computes_nothing(const ggml_tensor* op) {
    return op->op == GGML_OP_NONE || op->op == GGML_OP_RESHAPE || op->op == GGML_OP_VIEW ||
           op->op == GGML_OP_PERMUTE || op->op == GGML_OP_TRANSPOSE;
}

bool is_product(const ggml_tensor* op) {
    return (op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID) &&
           in_weights_buffer(op->src[0]);
}

}  // namespace

bool Pass::supports(const ggml_tensor* op) {
    if (computes_nothing(op)) return true;
    for (int i = is_product(op); i < GGML_MAX_SRC; i++) {
        if (op->src[i] && in_weights_buffer(op->src[i])) return false;
    }
    if (is_product(op)) {
        return !op->src[0]->view_src && Matrices(*kernels, op->src[0]).format &&
               Products::supports(op);
    }
    return op->op == GGML_OP_FLASH_ATTN_EXT ? Attentions::supports(op) : SmallOps::supports(op);
}

ggml_status Pass::run(ggml_cgraph* graph) try {
    ops_.clear();
    for (ggml_tensor* op : std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph))) {
        if (op->flags & GGML_TENSOR_FLAG_COMPUTE && !computes_nothing(op) && !ggml_is_empty(op)) {
            ops_.push_back(op);
        }
    }
    attentions_.forget_masks();
    ggml_status status = GGML_STATUS_SUCCESS;
    with_team(threads, pool_, [&](Team& team) { status = lead(team); });
    return status;
} catch (const std::bad_alloc&) {
    return GGML_STATUS_ALLOC_FAILED;
}

ggml_status Pass::lead(Team& team) {
    for (size_t first = 0, end = 1; first < ops_.size(); first = end++) {
        if (is_aborted && is_aborted(abort_data)) return GGML_STATUS_ABORTED;
        ggml_tensor* op = ops_[first];
        if (is_product(op)) {
            const uint8_t* wanted = wanted_bands(op);
            while (!wanted && end < ops_.size() && is_product(ops_[end]) &&
                   Products::alike(op, ops_[end]))
                end++;
            products_.run(team, std::span(ops_).subspan(first, end - first), wanted);
        } else if (op->op == GGML_OP_FLASH_ATTN_EXT) {
            attentions_.run(team, op);
        } else {
            small_ops_.run(team, op);
        }
    }
    return GGML_STATUS_SUCCESS;
}

const uint8_t* Pass::wanted_bands(const ggml_tensor* op) const {
    if (!shortlist_ || op->ne[0] != vocabulary_size_) return nullptr;
    const std::string_view name = op->src[0]->name;
    return name == "output.weight" || name == "token_embd.weight" ? shortlist_ : nullptr;
}

}  // namespace localspec
