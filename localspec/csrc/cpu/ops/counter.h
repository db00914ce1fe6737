// Counter is an atomic number whose change threads can wait for.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

namespace localspec {

// `std::atomic::wait` would be shorter, but on Windows libc++ may do it by polling with sleeps of
// up to 8 ms. A condition variable is the system's own everywhere.
class alignas(128) Counter {
  public:
    std::atomic<int> value = 0;

    // Spins briefly and then sleeps, until `value` is no longer `old` and `wake` has been called.
    // Returns the new value.
    int await_change(int old);
    // Call it after a change. It costs nothing while nobody sleeps.
    void wake();

  private:
    std::atomic<int> waiters_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
};

}  // namespace localspec
