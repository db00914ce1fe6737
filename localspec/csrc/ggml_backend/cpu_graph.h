// The two things that the device uses of ggml's CPU back end: its graph runner and its threads.
#pragma once

#include <functional>

#include "../cpu/ops/thread_team.h"
#include "ggml-cpu.h"

namespace localspec {

// A short ggml graph in a buffer of its own.
class Graph {
  public:
    static constexpr int MAX_NODES = 16;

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

// Calls `body` on this thread, with a team of ggml's own threads. A second pool would compete with
// them for the cores wherever a forward pass alternates between the two devices.
void with_team(int threads, ggml_threadpool* pool, const std::function<void(ThreadTeam&)>& body);

}  // namespace localspec
