// Stands in for `ops/team.cpp`: the leader runs every task itself, and notes what each took.
#include <algorithm>
#include <ctime>

#include "device/exported.h"
#include "ops/team.h"

namespace localspec {
namespace {

// For each barrier: the leader's seconds since the last, the number of tasks, and their seconds.
// A graph ends with an entry of no tasks.
std::vector<double> notes;
double last = 0;

// It counts only while this thread runs, so other programs do not disturb it much.
double lap() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    const double now = time.tv_sec + 1e-9 * time.tv_nsec, seconds = last ? now - last : 0;
    last = now;
    return seconds;
}

}  // namespace

void Team::lead(int count) {
    if (count > 1) notes.insert(notes.end(), {lap(), double(count)});
    for (int index = 0; index < count; index++) {
        call_(task_, index, 0);
        if (count > 1) notes.push_back(lap());
    }
}

void Team::help(int) { round_.await_change(0); }

void Team::dismiss() {
    notes.insert(notes.end(), {lap(), 0});
    last = 0;
    round_.value++;
    round_.wake();
}

// Moves the notes to `to`, and gives their number.
EXPORTED size_t localspec_take_notes(double* to, size_t room) {
    const size_t count = std::min(room, notes.size());
    std::copy_n(notes.begin(), count, to);
    notes.clear();
    return count;
}

}  // namespace localspec
