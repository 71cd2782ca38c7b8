#include "services/rpc/await.h"

namespace stoker::rpc {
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

}  // namespace stoker::rpc
