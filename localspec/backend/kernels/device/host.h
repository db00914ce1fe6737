// What the device borrows from ggml's CPU back end: its threads, and its running of graphs.
#pragma once

#include <functional>

#include "../ops/team.h"
#include "ggml-cpu.h"

namespace localspec {

// A short graph, in memory of its own.
class Graph {
  public:
    static constexpr int MOST_NODES = 16;

    Graph();
    ~Graph();
    Graph(const Graph&) = delete;

    ggml_context* context() { return context_; }
    void clear();
    void add(ggml_tensor* node);
    ggml_cplan plan(int threads, ggml_threadpool* pool = nullptr);
    void compute(ggml_cplan plan);

  private:
    alignas(64) uint8_t memory_[4096];
    ggml_context* const context_;
    ggml_cgraph* const graph_;
};

// Calls `lead` on this thread, with a team of ggml's own threads. A second pool would fight them
// for the cores wherever a pass goes back and forth between the two devices.
void with_team(int threads, ggml_threadpool* pool, const std::function<void(Team&)>& lead);

}  // namespace localspec
