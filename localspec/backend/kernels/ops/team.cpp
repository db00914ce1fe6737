#include "team.h"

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
    for (int member = 0; member < size(); member++) {
        const uint64_t first = uint64_t(count) * member / size();
        const uint64_t end = uint64_t(count) * (member + 1) / size();
        runs_[member].bounds.store(first | end << 32, std::memory_order_release);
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
    int done = 0;
    for (int turn = 0; turn < size(); turn++) {
        for (int index; (index = claim((member + turn) % size(), turn == 0)) >= 0; done++) {
            call_(task_, index, member);
        }
    }
    if (done && unfinished_.value.fetch_sub(done) == done) unfinished_.wake();
}

// Gives -1 if the owner's run is used up.
int Team::claim(int owner, bool from_front) {
    std::atomic<uint64_t>& bounds = runs_[owner].bounds;
    for (uint64_t seen = bounds.load();;) {
        const int first = int(seen & 0xffffffff), end = int(seen >> 32);
        if (first == end) return -1;
        const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t(1) << 32);
        if (bounds.compare_exchange_weak(seen, rest)) return from_front ? first : end - 1;
    }
}

}  // namespace localspec
