#include "services/contracts/device/launch_queue.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace stoker::agent {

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
  const auto spent = std::chrono::steady_clock::now() - start;
  if (spent > std::chrono::microseconds(2)) {
    sched_yield();
  }
  return spent < limit;
}

}  // namespace stoker::agent
