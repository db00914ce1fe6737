#include "counter.h"

#include <chrono>

namespace localspec {
namespace {

// This is longer than the gaps within a forward pass, and much shorter than the system's time
// slice.
constexpr std::chrono::microseconds SPIN(200);

void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}

}  // namespace

int Counter::await_change(int old) {
    const auto deadline = std::chrono::steady_clock::now() + SPIN;
    do {
        for (int turn = 0; turn < 64; turn++) {
            if (const int now = value; now != old) return now;
            relax();
        }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    waiters_++;
    changed_.wait(lock, [&] { return value != old; });
    waiters_--;
    return value;
}

void Counter::wake() {
    if (!waiters_) return;
    // A thread that has seen the old value holds the lock until it is waiting.
    mutex_.lock();
    mutex_.unlock();
    changed_.notify_all();
}

}  // namespace localspec
