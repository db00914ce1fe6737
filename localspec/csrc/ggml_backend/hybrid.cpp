#include "hybrid.h"

#include <algorithm>
#include <cstring>

#include "../cpu/ops/tensor_rows.h"
#include "../exported.h"
#include "pages.h"
#include "params.h"
#include "views.h"

namespace localspec {
namespace {

constexpr int INITIAL_STATES = 5;

bool is_window(const ggml_tensor* t) { return is_part_of(t, "cache_r_l"); }
bool is_state(const ggml_tensor* t) { return is_part_of(t, "cache_s_l"); }

bool is_gathered(const ggml_tensor* t, bool (&is_cached)(const ggml_tensor*)) {
    return whole_of(t)->op == GGML_OP_GET_ROWS && is_cached(whole_of(t)->src[0]);
}

bool is_joined(const ggml_tensor* t) {
    return whole_of(t)->op == GGML_OP_CONCAT && is_gathered(whole_of(t)->src[0], is_window);
}

// A GATED_DELTA_NET's result is the tokens' outputs, and after those the new states.
bool is_new_state(const ggml_tensor* t) {
    return whole_of(t)->op == GGML_OP_GATED_DELTA_NET && (t->view_offs || !t->view_src);
}

// Whether a tensor does not hold what it would with ggml, or may be out of date.
bool is_private(const ggml_tensor* t) {
    return t && (is_state(t) || is_window(t) || is_gathered(t, is_state) || is_joined(t) ||
                 is_new_state(t));
}

int cell_of(const ggml_tensor* view) { return int(view->view_offs / whole_of(view)->nb[1]); }

}  // namespace

Hybrid::Role Hybrid::role_of(const ggml_tensor* op) {
    const ggml_tensor *first = op->src[0], *second = op->src[1];
    switch (op->op) {
        case GGML_OP_FILL:
            if (is_window(op)) return Role::SMALL;
            if (is_state(op)) return Role::CLEAR_STATE;
            break;
        case GGML_OP_GET_ROWS:
            if (is_window(first) && first->type == GGML_TYPE_F32) return Role::SMALL;
            if (is_state(first) && first->type == GGML_TYPE_F32) return Role::GATHER_STATES;
            break;
        case GGML_OP_CPY:
            if (is_window(op) && is_gathered(first, is_window)) return Role::SMALL;
            if (is_window(op) && is_joined(first)) return Role::STORE_WINDOW;
            if (is_state(op) && (is_gathered(first, is_state) || is_new_state(first)))
                return Role::STORE_STATES;
            break;
        case GGML_OP_CONCAT:
            if (is_joined(op) && op->op_params[0] == 0 && first->ne[0] < MAX_TAPS &&
                second->nb[1] == sizeof(float))
                return Role::JOIN_WINDOW;
            return is_joined(op) ? Role::UNEXPECTED : Role::NONE;
        case GGML_OP_SSM_CONV:
            return is_joined(first) && !first->view_src && second->type == GGML_TYPE_F32
                       ? Role::CONVOLVE
                       : Role::UNEXPECTED;
        case GGML_OP_GATED_DELTA_NET:
            return is_gathered(op->src[INITIAL_STATES], is_state) && GatedDeltaNetOp::supports(op)
                       ? Role::RECUR
                       : Role::UNEXPECTED;
        default:
            break;
    }
    if (std::any_of(op->src, op->src + GGML_MAX_SRC, is_private)) return Role::UNEXPECTED;
    return op->op == GGML_OP_CONT || op->op == GGML_OP_REPEAT ? Role::SMALL : Role::NONE;
}

bool Hybrid::inspect(const ggml_tensor* op) {
    const Role role = role_of(op);
    unexpected_ |= role == Role::UNEXPECTED || !TreeAttention::understands(op);
    if (role == Role::GATHER_STATES) layer_of(op->src[0]);
    return role != Role::NONE && role != Role::UNEXPECTED;
}

bool Hybrid::start() {
    // llama.cpp has touched every cell to clear it, and clears a cell again when it is first used.
    for (const auto& [states, layer] : layers_) {
        if (states->data) release_pages(states->data, ggml_nbytes(states));
    }
    return !unexpected_ && !layers_.empty();
}

void Hybrid::correct_inputs(std::span<ggml_tensor* const> ops) {
    if (!verifying_) return trees_.parents.clear();
    for (const ggml_tensor* op : ops) attention_.correct_inputs(op, trees_);
}

bool Hybrid::run(ThreadTeam& team, const ggml_tensor* op) {
    const Role role = role_of(op);
    if (role >= Role::GATHER_STATES && first_cell_ < 0) return false;
    switch (role) {
        case Role::JOIN_WINDOW:
            first_cell_ = -1;
            join_window(team, op);
            return !verifying_ || (op->src[1]->ne[0] == trees_.size &&
                                   size_t(op->ne[2] * trees_.size) == trees_.parents.size());
        case Role::STORE_WINDOW:
            store_window(team, op);
            return true;
        case Role::CLEAR_STATE:
            layer_of(op).accept(cell_of(op), {});
            memset(op->data, 0, ggml_nbytes(op));
            return true;
        case Role::GATHER_STATES:
            gather_states(op);
            return true;
        case Role::CONVOLVE:
            convolve(team, op, current_trees());
            return true;
        case Role::RECUR:
            layer_of(whole_of(op->src[INITIAL_STATES])->src[0])
                .run(team, op, first_cell_, current_trees(), scratch_);
            return true;
        default:
            return role == Role::STORE_STATES;
    }
}

void Hybrid::begin_trees(Trees trees) {
    trees_ = std::move(trees), verifying_ = true;
    attention_.start_pass();
}

bool Hybrid::keep(int tree, std::span<const int32_t> path) {
    if (trees_.empty()) return false;
    const int cell = first_cell_ + tree;
    for (auto& [states, layer] : layers_) layer.accept(cell, path);
    for (const auto& [cache, windows] : windows_)
        windows.rows->write_window(trees_, tree, path.back(), row_of<float>(cache, cell));
    attention_.keep(tree * trees_.size, path);
    return true;
}

void Hybrid::flush() {
    for (auto& [states, layer] : layers_) layer.flush();
}

const Trees& Hybrid::current_trees() const {
    static const Trees none;
    return verifying_ ? trees_ : none;
}

GatedDeltaNetOp& Hybrid::layer_of(const ggml_tensor* states) {
    return layers_.try_emplace(whole_of(states), *kernels, whole_of(states)).first->second;
}

void Hybrid::store_window(ThreadTeam& team, const ggml_tensor* op) {
    const ggml_tensor *concat = whole_of(op->src[0]), *cache = whole_of(op);
    const auto* numbers = static_cast<const float*>(concat->data);
    first_cell_ = cell_of(op);
    if (verifying_) {
        Windows& windows = windows_[cache];
        windows.numbers.assign(numbers, numbers + ggml_nelements(concat));
        windows.rows.emplace(concat, windows.numbers.data());
    }
    const JoinedRows rows(concat, numbers);
    // A tree may never be kept, and its sequence may have moved. So it stores the window it found.
    const int last = verifying_ ? -1 : rows.tokens - 1;
    team.parallel_for(int(concat->ne[2]), [&](int sequence, int) {
        float* window = row_of<float>(cache, first_cell_ + sequence);
        rows.write_window(current_trees(), sequence, last, window);
    });
}

// `find_slot` moves states when the sequences of a pass do not lie side by side, and copies the
// cleared one to each new sequence. Mostly every state is in its cell already.
void Hybrid::gather_states(const ggml_tensor* op) {
    const ggml_tensor* states = whole_of(op->src[0]);
    const auto* sources = static_cast<const int32_t*>(op->src[1]->data);
    std::vector<int> moved;
    for (int i = 0; i < op->ne[1]; i++) {
        if (sources[i] != first_cell_ + i) moved.push_back(i);
    }
    if (!moved.empty()) layer_of(states).flush();
    for (int i : moved) memcpy(row_of<void>(op, i), row_of<void>(states, sources[i]), op->nb[1]);
    for (int i : moved)
        memcpy(row_of<void>(states, first_cell_ + i), row_of<void>(op, i), op->nb[1]);
}

// `backend/step/functions.py` has the signatures of these.
EXPORTED Hybrid* localspec_hybrid_new() { return new Hybrid; }
EXPORTED void localspec_hybrid_free(Hybrid* hybrid) { delete hybrid; }
EXPORTED bool localspec_hybrid_start(Hybrid* hybrid) { return hybrid->start(); }
EXPORTED void localspec_hybrid_flush(Hybrid* hybrid) { hybrid->flush(); }
EXPORTED void localspec_hybrid_end_trees(Hybrid* hybrid) { hybrid->end_trees(); }

EXPORTED void localspec_hybrid_begin_trees(Hybrid* hybrid, const int32_t* parents, int32_t count,
                                           int32_t size) {
    hybrid->begin_trees({size, {parents, parents + count * size}});
}

EXPORTED bool localspec_hybrid_keep(Hybrid* hybrid, int32_t tree, const int32_t* path,
                                    int32_t length) {
    return hybrid->keep(tree, {path, size_t(length)});
}

}  // namespace localspec
