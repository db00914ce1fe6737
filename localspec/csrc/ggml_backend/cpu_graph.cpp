#include "cpu_graph.h"

#include <exception>

namespace localspec {

Graph::Graph()
    : context_(ggml_init({sizeof memory_, memory_, true})),
      graph_(ggml_new_graph_custom(context_, MAX_NODES, false)) {}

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

void with_team(int threads, ggml_threadpool* pool, const std::function<void(ThreadTeam&)>& body) {
    struct Shared {
        ThreadTeam team;
        const std::function<void(ThreadTeam&)>& body;
        std::exception_ptr failure;
    } shared = {ThreadTeam(threads), body, nullptr};
    const auto join = [](ggml_tensor*, int thread, int, void* data) {
        auto& shared = *static_cast<Shared*>(data);
        if (thread) return shared.team.run_worker(thread);
        try {
            shared.body(shared.team);
        } catch (...) {
            shared.failure = std::current_exception();
        }
        shared.team.stop_workers();
    };
    Graph graph;
    graph.add(ggml_custom_4d(graph.context(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, join, threads,
                             &shared));
    graph.compute(graph.plan(threads, pool));
    if (shared.failure) std::rethrow_exception(shared.failure);
}

}  // namespace localspec
