#include "host.h"

#include <exception>

namespace localspec {

Graph::Graph()
    : context_(ggml_init({sizeof memory_, memory_, true})),
      graph_(ggml_new_graph_custom(context_, MOST_NODES, false)) {}

Graph::~Graph() { ggml_free(context_); }

void Graph::clear() { ggml_graph_clear(graph_); }

void Graph::add(ggml_tensor* node) {
    node->flags |= GGML_TENSOR_FLAG_COMPUTE;
    ggml_graph_add_node(graph_, node);
}

ggml_cplan Graph::plan(int threads, ggml_threadpool* pool) {
    return ggml_graph_plan(graph_, threads, pool);
}

void Graph::compute(ggml_cplan plan) { ggml_graph_compute(graph_, &plan); }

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
    Graph graph;
    graph.add(ggml_custom_4d(graph.context(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, join, threads,
                             &meeting));
    graph.compute(graph.plan(threads, pool));
    if (meeting.failure) std::rethrow_exception(meeting.failure);
}

}  // namespace localspec
