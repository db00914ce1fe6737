#include "tree_attention.h"

#include <algorithm>
#include <cstring>

#include "../cpu/ops/flash_attn.h"
#include "../cpu/ops/tensor_rows.h"
#include "views.h"

namespace localspec {
namespace {

// Under M-RoPE a token of text has its position three times, and then a zero.
constexpr int TEXT_SECTIONS = 3;

bool is_input(const ggml_tensor* t) { return whole_of(t)->flags & GGML_TENSOR_FLAG_INPUT; }

bool stores_in_kv_cache(const ggml_tensor* op) {
    return op->op == GGML_OP_SET_ROWS &&
           (is_part_of(op, "cache_k_l") || is_part_of(op, "cache_v_l"));
}

}  // namespace

bool TreeAttention::understands(const ggml_tensor* op) {
    switch (op->op) {
        case GGML_OP_ROPE:
            return is_input(op->src[1]);
        case GGML_OP_FLASH_ATTN_EXT:
            return FlashAttnOp::supports(op) && is_input(op->src[FlashAttnOp::MASK]) &&
                   op->src[FlashAttnOp::MASK]->ne[3] == op->src[FlashAttnOp::QUERIES]->ne[3];
        case GGML_OP_SOFT_MAX:  // With a mask, it is attention that does not use our kernel.
            return !op->src[1];
        default:
            return !stores_in_kv_cache(op) ||
                   (is_input(op->src[1]) && op->src[1]->type == GGML_TYPE_I64 &&
                    op->nb[1] == whole_of(op)->nb[1]);
    }
}

void TreeAttention::start_pass() {
    caches_.clear();
    corrected_mask_ = nullptr;
}

void TreeAttention::correct_inputs(const ggml_tensor* op, const Trees& trees) {
    if (op->op == GGML_OP_ROPE) {
        correct_positions(op, trees);
    } else if (stores_in_kv_cache(op)) {
        const auto* cells = static_cast<const int64_t*>(op->src[1]->data);
        cells_.assign(cells, cells + trees.parents.size());
        caches_.push_back(whole_of(op));
    } else if (op->op == GGML_OP_FLASH_ATTN_EXT && op->src[FlashAttnOp::MASK] != corrected_mask_) {
        correct_mask(op, trees);
        corrected_mask_ = op->src[FlashAttnOp::MASK];
    }
}

void TreeAttention::keep(int first_token, std::span<const int32_t> path) const {
    for (int depth = 0; depth < int(path.size()); depth++) {
        if (path[depth] == depth) continue;
        const int64_t from = cells_[first_token + path[depth]], to = cells_[first_token + depth];
        for (const ggml_tensor* cache : caches_)
            memcpy(row_of<void>(cache, to), row_of<void>(cache, from), cache->nb[1]);
    }
}

void TreeAttention::correct_positions(const ggml_tensor* rope, const Trees& trees) {
    const int count = int(trees.parents.size());
    const int sections = std::min(int(rope->src[1]->ne[0]) / count, TEXT_SECTIONS);
    for (int section = 0; section < sections; section++) {
        int32_t* positions = static_cast<int32_t*>(rope->src[1]->data) + section * count;
        for (int token = 0; token < count; token++) {
            const int parent = trees.parents[token], root = token - token % trees.size;
            if (parent >= 0) positions[token] = positions[root + parent] + 1;
        }
    }
}

void TreeAttention::correct_mask(const ggml_tensor* attention, const Trees& trees) const {
    const ggml_tensor *mask = attention->src[FlashAttnOp::MASK],
                      *cell_list = attention->src[FlashAttnOp::CELL_LIST];
    uint64_t sees[MAX_TOKENS];
    for (int token = 0; token < int(cells_.size()); token++) {
        const int parent = trees.parents[token], root = token - token % trees.size;
        sees[token] = uint64_t(1) << token | (parent < 0 ? 0 : sees[root + parent]);
    }
    const auto [lowest, highest] = std::ranges::minmax(cells_);
    const int rows = int(attention->src[FlashAttnOp::QUERIES]->ne[1]);
    for (int slice = 0; slice < mask->ne[3]; slice++) {
        for (int column = 0; column < mask->ne[0]; column++) {
            const int cell = cell_list ? row_of<int32_t>(cell_list, slice)[column] : column;
            if (cell < lowest || cell > highest) continue;
            const auto found = std::ranges::find(cells_, cell);
            for (int row = 0; row < rows && found != cells_.end(); row++) {
                if (!(sees[slice * rows + row] >> (found - cells_.begin()) & 1))
                    row_of<uint16_t>(mask, row, 0, slice)[column] = FlashAttnOp::MASKED;
            }
        }
    }
}

}  // namespace localspec
