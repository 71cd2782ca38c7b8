#include "services/contracts/device/launch_queue.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

namespace stoker::agent {
namespace {

/// How long a wait spins before it first yields.
constexpr std::chrono::microseconds kSpinWithoutYielding{2};
/// A yield that takes this long has given a time slice to some busy thread.
constexpr std::chrono::microseconds kSlowYield{500};
/// The range of the number of waits that sleep after a slow yield. It grows with each slow yield,
/// so that on a core that stays busy their cost comes to about a microsecond a wait.
constexpr uint32_t kFewestSleeps = 16;
constexpr uint32_t kMostSleeps = 4096;
/// After this many quick yields in a row, the core is taken to be idle again.
constexpr uint32_t kQuickYieldsWhenIdle = 1000;

/// What a thread has learnt of the competition for its core.
struct YieldHistory {
  uint32_t sleeps_left = 0;
  uint32_t last_sleeps = 0;
  uint32_t quick_yields = 0;
};

}  // namespace

void Doorbell::wake() {
  uint32_t seen = word_.load();
  while (!word_.compare_exchange_weak(seen, (seen | 1U) + 1)) {
  }
  syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Doorbell::sleep(uint32_t seen, std::chrono::nanoseconds limit) {
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(limit);
  const timespec timeout{seconds.count(), (limit - seconds).count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

bool keep_spinning(std::chrono::steady_clock::time_point start, std::chrono::nanoseconds limit) {
  thread_local YieldHistory history;
  const auto now = std::chrono::steady_clock::now();
  if (now - start <= kSpinWithoutYielding) {
    return true;
  }
  if (history.sleeps_left != 0) {
    --history.sleeps_left;
    return false;
  }
  sched_yield();
  if (std::chrono::steady_clock::now() - now >= kSlowYield) {
    const uint32_t sleeps = std::clamp(4 * history.last_sleeps, kFewestSleeps, kMostSleeps);
    history = {.sleeps_left = sleeps, .last_sleeps = sleeps};
    return false;
  }
  if (++history.quick_yields == kQuickYieldsWhenIdle) {
    history = {};
  }
  return now - start < limit;
}

}  // namespace stoker::agent
