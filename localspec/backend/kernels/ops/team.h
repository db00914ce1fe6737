// Shares tasks among threads that another has started.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "counter.h"

namespace localspec {

// The leader, member 0, calls `each` while the others are in `help`. Each member starts on its own
// run of tasks, which keeps its reads in sequence, and then takes from the end of the others'. So
// the leader never waits for a helper that is slow to arrive, or that has lost its core between
// tasks.
class Team {
  public:
    explicit Team(int size) : size_(size), runs_(std::min(size, MOST_RUNS)) {}
    int size() const { return size_; }
    // Into how many tasks to cut work that can be cut at will. With several for each member, fast
    // cores relieve slow ones. Two cores are taken to be alike.
    int wanted_tasks() const { return size_ <= 2 ? size_ : 4 * size_; }

    // Calls `task(index, member)` for each index below `count`. A task must not throw.
    template <class Task>
    void each(int count, const Task& task) {
        task_ = &task;
        call_ = [](const void* task, int index, int member) {
            (*static_cast<const Task*>(task))(index, member);
        };
        lead(count);
    }

    // Returns after `dismiss`.
    void help(int member);
    void dismiss();

  private:
    // The bits of `open_`. Further members have no run of their own.
    static constexpr int MOST_RUNS = 64;

    // The first task in the low half, and the end in the high half.
    struct alignas(128) Run {
        std::atomic<uint64_t> bounds = 0;
    };

    void lead(int count);
    void work(int member);
    int claim(int owner, bool from_front);

    const int size_;
    std::vector<Run> runs_;
    // A helper reads these only once it has claimed a task, and they cannot change until it is
    // done.
    const void* task_ = nullptr;
    void (*call_)(const void*, int, int) = nullptr;
    // A bit for each run with tasks left, so that a member need not fetch every run to find out.
    alignas(128) std::atomic<uint64_t> open_ = 0;
    Counter unfinished_, round_;
};

}  // namespace localspec
