#include "host.h"

#include <algorithm>
#include <exception>

#include "ggml-cpu.h"

namespace localspec {
namespace {

// An operation is shared out only in slices of at least this many numbers.
constexpr int64_t LEAST_SLICE = 4096;

// A graph of one node, in memory of its own.
class Solo {
  public:
    Solo()
        : context_(ggml_init({sizeof memory_, memory_, true})),
          graph_(ggml_new_graph_custom(context_, 1, false)) {}
    ~Solo() { ggml_free(context_); }
    Solo(const Solo&) = delete;

    ggml_context* context() { return context_; }
    Solo& of(ggml_tensor* node) {
        node->flags |= GGML_TENSOR_FLAG_COMPUTE;
        ggml_graph_add_node(graph_, node);
        return *this;
    }
    ggml_cplan plan(int threads, ggml_threadpool* pool = nullptr) {
        return ggml_graph_plan(graph_, threads, pool);
    }
    void compute(ggml_cplan plan) { ggml_graph_compute(graph_, &plan); }

  private:
    alignas(64) uint8_t memory_[2048];
    ggml_context* const context_;
    ggml_cgraph* const graph_;
};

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

}  // namespace

void with_team(int threads, ggml_threadpool* pool, const std::function<void(Team&)>& lead) {
    struct Meeting {
        Team team;
        const std::function<void(Team&)>& lead;
        std::exception_ptr failure;
    } meeting = {Team(threads), lead, nullptr};
    const auto join = [](ggml_tensor*, int member, int, void* data) {
        auto& meeting = *static_cast<Meeting*>(data);
        if (member) return meeting.team.help(member);
        try {
            meeting.lead(meeting.team);
        } catch (...) {
            meeting.failure = std::current_exception();
        }
        meeting.team.dismiss();
    };
    Solo solo;
    solo.of(ggml_custom_4d(solo.context(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, join, threads,
                           &meeting));
    solo.compute(solo.plan(threads, pool));
    if (meeting.failure) std::rethrow_exception(meeting.failure);
}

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
        case GGML_OP_SOFT_MAX:  // That of a router. One with a mask is attention's, and is not
                                // small.
            return !op->src[1] && !op->src[2];
        case GGML_OP_SET_ROWS:
            return op->type == GGML_TYPE_F16 || op->type == GGML_TYPE_Q8_0;
        case GGML_OP_MUL_MAT:  // The rotation of a quantised cache.
            return op->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD &&
                   op->src[1]->type == GGML_TYPE_F32;
        default:
            return false;
    }
}

void SmallOps::run(Team& team, ggml_tensor* op) {
    const Axes axes = axes_of(op);
    const int64_t numbers = ggml_nelements(op->op == GGML_OP_SET_ROWS ? op->src[0] : op);
    const int slices = int(
        std::clamp<int64_t>(numbers / LEAST_SLICE, 1, std::min<int64_t>(axes.tokens, team.size())));
    // No slice needs more working memory than the whole.
    const ggml_cplan whole = Solo().of(op).plan(1);
    scratch_.resize(team.size());
    for (Scratch& scratch : scratch_) scratch.reserve(whole.work_size);
    team.each(slices, [&](int slice, int member) {
        const int64_t first = axes.tokens * slice / slices,
                      end = axes.tokens * (slice + 1) / slices;
        ggml_tensor result = *op, sources[3];
        narrow(result, axes.result, first, end);
        for (int i = 0; i < 3 && op->src[i]; i++) {
            result.src[i] = &(sources[i] = *op->src[i]);
            narrow(sources[i], axes.sources[i], first, end);
        }
        ggml_cplan plan = whole;
        plan.work_data = scratch_[member].data();
        Solo().of(&result).compute(plan);
    });
}

}  // namespace localspec
