// ThreadTeam is a work-stealing parallel loop over threads that the caller has started.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "counter.h"

namespace localspec {

// The main thread, number 0, calls `parallel_for` while the others are in `run_worker`. Each thread
// starts on its own range of tasks, which keeps its reads sequential, and then steals from the end
// of the other ranges. So the main thread never waits for a worker that is slow to start, or that
// was descheduled between tasks.
class ThreadTeam {
  public:
    explicit ThreadTeam(int size) : size_(size), ranges_(std::min(size, MAX_RANGES)) {}
    int size() const { return size_; }
    // The number of tasks to divide work into. With several for each thread, fast cores take over
    // work from slow ones. Two cores are assumed to be equally fast.
    int wanted_tasks() const { return size_ <= 2 ? size_ : 4 * size_; }

    // Calls `task(index, thread)` for each index below `count`. A task must not throw.
    template <class Task>
    void parallel_for(int count, const Task& task) {
        task_ = &task;
        call_ = [](const void* task, int index, int thread) {
            (*static_cast<const Task*>(task))(index, thread);
        };
        run_tasks(count);
    }

    // Returns after `stop_workers`.
    void run_worker(int thread);
    void stop_workers();

  private:
    // The number of bits in `open_`. Further threads have no range of their own.
    static constexpr int MAX_RANGES = 64;

    // The first task in the low half, and the end in the high half.
    struct alignas(128) TaskRange {
        std::atomic<uint64_t> bounds = 0;
    };

    void run_tasks(int count);
    void work(int thread);
    int claim(int owner, bool from_front);

    const int size_;
    std::vector<TaskRange> ranges_;
    // A worker reads these only after claiming a task, and they cannot change until that is done.
    const void* task_ = nullptr;
    void (*call_)(const void*, int, int) = nullptr;
    // A bit for each range with tasks left, so that a thread need not load every range to find out.
    alignas(128) std::atomic<uint64_t> open_ = 0;
    Counter unfinished_, round_;
};

}  // namespace localspec
