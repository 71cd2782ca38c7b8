#include "common/interrupt.h"

#include <thread>

namespace stoker {
namespace {

thread_local const std::function<bool()>* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost, &check_)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

Status check_interrupt() {
  if (innermost != nullptr && (*innermost)()) {
    return fail(Code::kCancelled, "interrupted");
  }
  return {};
}

Status sleep_unless_interrupted(Duration wait) {
  for (const Deadline end = Deadline::after(wait); !end.expired();) {
    STOKER_TRY(check_interrupt());
    std::this_thread::sleep_for(std::min(end.remaining(), kInterruptPeriod));
  }
  return {};
}

}  // namespace stoker
