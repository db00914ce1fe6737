#include "small_ops.h"

#include <algorithm>
#include <new>

#include "ggml-cpu.h"

namespace localspec {
namespace {

// Operations are divided among threads only in slices of at least this many numbers.
constexpr int64_t MIN_SLICE = 4096;

// The axis along which each tensor has its tokens, or NONE where all tokens use the whole tensor.
constexpr int NONE = -1;
struct Axes {
    int64_t tokens;
    int result, sources[3];
};

Axes axes_of(const ggml_tensor* op) {
    const int axis = op->ne[2] > 1 ? 2 : 1;
    const Axes whole = {1, NONE, {NONE, NONE, NONE}};
    if (op->ne[3] > 1) return whole;
    switch (op->op) {
        case GGML_OP_ROPE:  // Some models have several positions for a token, in separate runs.
            return op->src[1]->ne[0] == op->ne[2] ? Axes{op->ne[2], 2, {2, 0, NONE}} : whole;
        case GGML_OP_SET_ROWS:
            return axis == 1 ? Axes{op->src[0]->ne[1], NONE, {1, 0, NONE}} : whole;
        case GGML_OP_GET_ROWS:
            return axis == 1 ? Axes{op->ne[1], 1, {NONE, 0, NONE}} : whole;
        case GGML_OP_CONT:  // These four come only from `Hybrid`.
        case GGML_OP_CPY:
        case GGML_OP_FILL:
        case GGML_OP_REPEAT:
            return whole;
        case GGML_OP_ADD_ID:
            return {op->ne[2], 2, {2, NONE, 1}};
        case GGML_OP_MUL_MAT:
            return {op->ne[axis], axis, {NONE, axis, NONE}};
        default:
            Axes axes = {op->ne[axis], axis, {NONE, NONE, NONE}};
            for (int i = 0; i < 3 && op->src[i]; i++) {
                const int64_t length = op->src[i]->ne[axis];
                if (length != 1 && length != axes.tokens) return whole;
                axes.sources[i] = length == 1 ? NONE : axis;
            }
            return axes;
    }
}

void narrow(ggml_tensor& tensor, int axis, int64_t first, int64_t end) {
    if (axis == NONE) return;
    tensor.data = static_cast<uint8_t*>(tensor.data) + first * tensor.nb[axis];
    tensor.ne[axis] = end - first;
}

int64_t numbers_in(std::span<ggml_tensor* const> ops) {
    int64_t numbers = 0;
    for (const ggml_tensor* op : ops) {
        numbers += ggml_nelements(op->op == GGML_OP_SET_ROWS ? op->src[0] : op);
    }
    return numbers;
}

// The bytes of a tensor. The first token's end at `first_end`, and each next one's lie `stride`
// further on. That is 0 if any token may use any of them.
struct Extent {
    uintptr_t begin, end, first_end, stride;

    Extent(const ggml_tensor* tensor, int axis)
        : begin(uintptr_t(tensor->data)), end(begin + ggml_nbytes(tensor)) {
        stride = axis == NONE ? 0 : tensor->nb[axis];
        first_end = axis == NONE ? end : end - (tensor->ne[axis] - 1) * stride;
    }
};

// Whether some byte belongs to one token in `a` and to another in `b`.
bool mixes_tokens(const Extent& a, const Extent& b) {
    if (a.end <= b.begin || b.end <= a.begin) return false;
    return a.stride != b.stride ||
           std::max(a.first_end, b.first_end) - std::min(a.begin, b.begin) > a.stride;
}

// Whether a slice of `writer` writes where another slice of `other` reads or writes. It goes by
// addresses, since ggml gives the memory of a tensor that is done with to one of any other shape.
bool disturbs(const ggml_tensor* writer, const ggml_tensor* other) {
    const Extent written(writer, axes_of(writer).result);
    const Axes axes = axes_of(other);
    for (int i = 0; i < 3 && other->src[i]; i++) {
        if (mixes_tokens(written, {other->src[i], axes.sources[i]})) return true;
    }
    return mixes_tokens(written, {other, axes.result});
}

// How many of the first operations a slice of the tokens can go through without the other slices.
size_t independent_count(std::span<ggml_tensor* const> ops) {
    const int64_t tokens = axes_of(ops[0]).tokens;
    for (size_t next = 1; next < ops.size(); next++) {
        if (axes_of(ops[next]).tokens != tokens) return next;
        for (size_t earlier = 0; tokens > 1 && earlier < next; earlier++) {
            if (disturbs(ops[earlier], ops[next]) || disturbs(ops[next], ops[earlier])) return next;
        }
    }
    return ops.size();
}

}  // namespace

// What one thread needs to run a graph alone. It is kept, because `ggml_init` takes a lock that all
// threads share, and `ggml_threadpool_new` makes a system call on Windows.
struct SmallOps::ThreadState {
    Graph graph;
    Scratch scratch;
    ggml_threadpool* pool;
    ggml_tensor results[Graph::MAX_NODES], sources[Graph::MAX_NODES][3];

    ThreadState() {
        ggml_threadpool_params one = {};
        one.n_threads = 1;
        if (!(pool = ggml_threadpool_new(&one))) throw std::bad_alloc();
    }
    ~ThreadState() { ggml_threadpool_free(pool); }

    void take_slice(std::span<ggml_tensor* const> ops, int slice, int slices) {
        graph.clear();
        for (size_t n = 0; n < ops.size(); n++) {
            const Axes axes = axes_of(ops[n]);
            const int64_t first = axes.tokens * slice / slices,
                          end = axes.tokens * (slice + 1) / slices;
            narrow(results[n] = *ops[n], axes.result, first, end);
            for (int i = 0; i < 3 && ops[n]->src[i]; i++) {
                narrow(sources[n][i] = *ops[n]->src[i], axes.sources[i], first, end);
                results[n].src[i] = &sources[n][i];
            }
            graph.add(&results[n]);
        }
    }

    void compute(ggml_cplan plan) {
        plan.threadpool = pool;
        plan.work_data = scratch.data();
        graph.compute(plan);
    }
};

SmallOps::SmallOps() = default;
SmallOps::~SmallOps() = default;

bool SmallOps::supports(const ggml_tensor* op) {
    switch (op->op) {
        case GGML_OP_ADD:
        case GGML_OP_ADD_ID:
        case GGML_OP_ARGSORT:
        case GGML_OP_CLAMP:
        case GGML_OP_DIV:
        case GGML_OP_GET_ROWS:
        case GGML_OP_GLU:
        case GGML_OP_MUL:
        case GGML_OP_NORM:
        case GGML_OP_RMS_NORM:
        case GGML_OP_ROPE:
        case GGML_OP_SCALE:
        case GGML_OP_SUM_ROWS:
        case GGML_OP_UNARY:
            return true;
        case GGML_OP_SOFT_MAX:  // A router's. One with a mask is attention's, and is large.
            return !op->src[1] && !op->src[2];
        // Every graph has a DUP and a SET_ROWS on it, for batches with both tokens and embeddings.
        // Even unused, they would cause a switch to ggml's CPU back end. Those of recurrent layers
        // stay there.
        case GGML_OP_DUP:
            return op->type == GGML_TYPE_F32 && op->src[0]->type == GGML_TYPE_F32;
        case GGML_OP_SET_ROWS:
            return op->type == GGML_TYPE_F16 || op->type == GGML_TYPE_Q8_0 ||
                   op->src[2]->op == GGML_OP_DUP;
        case GGML_OP_MUL_MAT:  // The rotation of a quantised cache.
            return op->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD &&
                   op->src[1]->type == GGML_TYPE_F32;
        default:
            return false;
    }
}

size_t SmallOps::run(ThreadTeam& team, std::span<ggml_tensor* const> ops) {
    ops = ops.first(std::min<size_t>(ops.size(), Graph::MAX_NODES));
    int slices = 1;
    if (team.size() > 1 && numbers_in(ops) >= 2 * MIN_SLICE) {
        ops = ops.first(independent_count(ops));
        const int64_t most = std::min<int64_t>(axes_of(ops[0]).tokens, team.wanted_tasks());
        slices = int(std::clamp<int64_t>(numbers_in(ops) / MIN_SLICE, 1, most));
    }
    while (int(thread_states_.size()) < team.size())
        thread_states_.push_back(std::make_unique<ThreadState>());
    ThreadState& main_thread = *thread_states_[0];
    main_thread.graph.clear();
    for (ggml_tensor* op : ops) main_thread.graph.add(op);
    // No slice needs more working memory than the whole.
    const ggml_cplan plan = main_thread.graph.plan(1);
    for (int thread = 0; thread < (slices > 1 ? team.size() : 1); thread++) {
        thread_states_[thread]->scratch.reserve(plan.work_size);
    }
    team.parallel_for(slices, [&](int slice, int thread) {
        if (slices > 1) thread_states_[thread]->take_slice(ops, slice, slices);
        thread_states_[thread]->compute(plan);
    });
    return ops.size();
}

}  // namespace localspec
