#include "team.h"

#include <bit>

namespace localspec {
namespace {

constexpr int DISMISSED = -1;

}  // namespace

void Team::lead(int count) {
    if (count <= 1 || size() == 1) {
        for (int index = 0; index < count; index++) call_(task_, index, 0);
        return;
    }
    unfinished_.value = count;
    // With few tasks, the first members have one each. The other runs are empty from last time.
    const int runs = std::min(count, int(runs_.size()));
    open_ = ~uint64_t(0) >> (MOST_RUNS - runs);
    for (int run = 0; run < runs; run++) {
        const uint64_t first = uint64_t(count) * run / runs,
                       end = uint64_t(count) * (run + 1) / runs;
        runs_[run].bounds.store(first | end << 32, std::memory_order_release);
    }
    round_.value++;
    round_.wake();
    work(0);
    for (int left = unfinished_.value; left;) left = unfinished_.await_change(left);
}

void Team::help(int member) {
    for (int round = 0; (round = round_.await_change(round)) != DISMISSED;) work(member);
}

void Team::dismiss() {
    round_.value = DISMISSED;
    round_.wake();
}

void Team::work(int member) {
    // The first open run from the member's own on, each at most once.
    for (uint64_t unvisited = ~uint64_t(0), open; (open = open_ & unvisited);) {
        const int owner = (member + std::countr_zero(std::rotr(open, member))) % MOST_RUNS;
        unvisited &= ~(uint64_t(1) << owner);
        int done = 0;
        for (int index; (index = claim(owner, owner == member)) >= 0; done++) {
            call_(task_, index, member);
        }
        if (done && unfinished_.value.fetch_sub(done) == done) unfinished_.wake();
    }
}

// Gives -1 if the owner's run is used up.
int Team::claim(int owner, bool from_front) {
    std::atomic<uint64_t>& bounds = runs_[owner].bounds;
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
