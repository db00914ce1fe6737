#include "thread_team.h"

#include <bit>

namespace localspec {
namespace {

constexpr int STOPPED = -1;

}  // namespace

void ThreadTeam::run_tasks(int count) {
    if (count <= 1 || size() == 1) {
        for (int index = 0; index < count; index++) call_(task_, index, 0);
        return;
    }
    unfinished_.value = count;
    // With few tasks, the first threads have one each. The other ranges are still empty.
    const int ranges = std::min(count, int(ranges_.size()));
    open_ = ~uint64_t(0) >> (MAX_RANGES - ranges);
    for (int range = 0; range < ranges; range++) {
        const uint64_t first = uint64_t(count) * range / ranges,
                       end = uint64_t(count) * (range + 1) / ranges;
        ranges_[range].bounds.store(first | end << 32, std::memory_order_release);
    }
    round_.value++;
    round_.wake();
    work(0);
    for (int left = unfinished_.value; left;) left = unfinished_.await_change(left);
}

void ThreadTeam::run_worker(int thread) {
    for (int round = 0; (round = round_.await_change(round)) != STOPPED;) work(thread);
}

void ThreadTeam::stop_workers() {
    round_.value = STOPPED;
    round_.wake();
}

void ThreadTeam::work(int thread) {
    // Visits each open range at most once, starting at the thread's own.
    for (uint64_t unvisited = ~uint64_t(0), open; (open = open_ & unvisited);) {
        const int owner = (thread + std::countr_zero(std::rotr(open, thread))) % MAX_RANGES;
        unvisited &= ~(uint64_t(1) << owner);
        int done = 0;
        for (int index; (index = claim(owner, owner == thread)) >= 0; done++) {
            call_(task_, index, thread);
        }
        if (done && unfinished_.value.fetch_sub(done) == done) unfinished_.wake();
    }
}

// Returns a task's index, or -1 if the owner's range is empty.
int ThreadTeam::claim(int owner, bool from_front) {
    std::atomic<uint64_t>& bounds = ranges_[owner].bounds;
    for (uint64_t seen = bounds.load();;) {
        const int first = int(seen & 0xffffffff), end = int(seen >> 32);
        if (first == end) return -1;
        const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t(1) << 32);
        if (!bounds.compare_exchange_weak(seen, rest)) continue;
        if (first + 1 == end) open_ &= ~(uint64_t(1) << owner);
        return from_front ? first : end - 1;
    }
}

}  // namespace localspec
