#include "graph_executor.h"

#include <algorithm>
#include <new>
#include <string_view>

#include "buffers.h"
#include "views.h"

namespace localspec {
namespace {

// How many nodes ahead `reorder` looks for a product with the same input.
constexpr int LOOKAHEAD = 24;

bool is_product(const ggml_tensor* op) {
    return (op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID) &&
           in_weights_buffer(op->src[0]);
}

// Whether `op` works in place, on the memory of one of `reader`'s inputs.
bool overwrites_input(const ggml_tensor* op, const ggml_tensor* reader) {
    if (computes_nothing(op) || !op->view_src) return false;
    return std::any_of(reader->src, reader->src + GGML_MAX_SRC, [&](const ggml_tensor* input) {
        return input && op->view_src == whole_of(input);
    });
}

// Whether a costly operation of a model with one layer has no effect on its KV cache.
bool follows_cache(const ggml_tensor* op) {
    if (!is_product(op)) return op->op == GGML_OP_FLASH_ATTN_EXT;
    const std::string_view name = op->src[0]->name;
    return name != "blk.0.attn_q.weight" && name != "blk.0.attn_k.weight" &&
           name != "blk.0.attn_v.weight";
}

}  // namespace

bool GraphExecutor::supports(const ggml_tensor* op) {
    if (computes_nothing(op)) return true;
    for (int i = is_product(op); i < GGML_MAX_SRC; i++) {
        if (op->src[i] && in_weights_buffer(op->src[i])) return false;
    }
    if (is_product(op)) {
        return !op->src[0]->view_src && PackedTensor(*kernels, op->src[0]).format &&
               MulMatOp::supports(op);
    }
    return op->op == GGML_OP_FLASH_ATTN_EXT ? FlashAttnOp::supports(op) : SmallOps::supports(op);
}

void GraphExecutor::reorder(ggml_cgraph* graph) const {
    ggml_tensor** nodes = ggml_graph_nodes(graph);
    for (int at = 0, count = ggml_graph_n_nodes(graph); at < count; at++) {
        if (!is_product(nodes[at])) continue;
        for (int later = at + 1; later < std::min(count, at + LOOKAHEAD); later++) {
            if (overwrites_input(nodes[later], nodes[at])) break;
            if (is_product(nodes[later]) && mul_mat_.alike(nodes[at], nodes[later])) {
                std::rotate(nodes + at + 1, nodes + later, nodes + later + 1);
                break;
            }
        }
    }
}

ggml_status GraphExecutor::run(ggml_cgraph* graph) try {
    ops_.clear();
    for (ggml_tensor* op : std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph))) {
        if (op->flags & GGML_TENSOR_FLAG_COMPUTE && !computes_nothing(op) && !ggml_is_empty(op)) {
            ops_.push_back(op);
        }
    }
    if (fills_cache_ && *fills_cache_) std::erase_if(ops_, follows_cache);
    flash_attn_.clear_mask_cache();
    if (hybrid_) hybrid_->correct_inputs(ops_);
    ggml_status status = GGML_STATUS_SUCCESS;
    with_team(threads, pool_, [&](ThreadTeam& team) { status = run_ops(team); });
    return status;
} catch (const std::bad_alloc&) {
    return GGML_STATUS_ALLOC_FAILED;
}

ggml_status GraphExecutor::run_ops(ThreadTeam& team) {
    for (size_t first = 0, end = 1; first < ops_.size(); first = end++) {
        if (is_aborted && is_aborted(abort_data)) return GGML_STATUS_ABORTED;
        ggml_tensor* op = ops_[first];
        if (is_product(op)) {
            const uint8_t* wanted = wanted_bands(op);
            while (!wanted && end < ops_.size() && is_product(ops_[end]) &&
                   mul_mat_.alike(op, ops_[end]))
                end++;
            mul_mat_.run(team, std::span(ops_).subspan(first, end - first), wanted);
        } else if (op->op == GGML_OP_FLASH_ATTN_EXT) {
            flash_attn_.run(team, op);
        } else if (hybrid_ && Hybrid::runs(op)) {
            if (!hybrid_->run(team, op)) return GGML_STATUS_FAILED;
        } else {
            while (end < ops_.size() && is_small(ops_[end])) end++;
            end = first + small_ops_.run(team, std::span(ops_).subspan(first, end - first));
        }
    }
    return GGML_STATUS_SUCCESS;
}

bool GraphExecutor::is_small(const ggml_tensor* op) const {
    return !is_product(op) && op->op != GGML_OP_FLASH_ATTN_EXT && !(hybrid_ && Hybrid::runs(op));
}

const uint8_t* GraphExecutor::wanted_bands(const ggml_tensor* op) const {
    if (!draft_vocab_ || op->ne[0] != vocabulary_size_) return nullptr;
    const std::string_view name = op->src[0]->name;
    return name == "output.weight" || name == "token_embd.weight" ? draft_vocab_ : nullptr;
}

}  // namespace localspec
