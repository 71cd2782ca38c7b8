#include "services/client/cache/connection.h"

#include <algorithm>

#include "services/schema/cache.capnp.h"

namespace stoker::cache {
namespace {

constexpr Duration kProbeTimeout = 100ms;
const SystemClock kClock;

}  // namespace

Connection::Connection(const rpc::ChannelOptions& options, Duration timeout, Guard guard)
    : channel_(options), timeout_(timeout) {
  if (guard == Guard::kBreaker) {
    breaker_.emplace(options.endpoint, local_file_system(), kClock);
  }
}

Status Connection::admit() {
  if (!breaker_) {
    return {};
  }
  const CircuitBreaker::Verdict verdict = breaker_->admit();
  if (verdict == CircuitBreaker::Verdict::kCall) {
    return {};
  }
  if (verdict == CircuitBreaker::Verdict::kProbe) {
    // Empty requests pass through the threads that serve real ones; a ping would not. A stalled
    // disk can hang writes alone.
    const Deadline deadline = Deadline::after(std::min(kProbeTimeout, timeout_));
    rpc::Request<schema::CacheGet> get;
    rpc::Request<schema::CachePut> put;
    if (channel_.call<schema::CacheGet>(get, deadline) &&
        channel_.call<schema::CachePut>(put, deadline)) {
      breaker_->reset();
      return {};
    }
  }
  return fail(Code::kUnavailable,
              "stoker-cache failed to answer recently and is being left alone for a while; see "
              "`stoker status`");
}

Status Connection::connect() {
  const auto session = channel_.connect(Deadline::after(timeout_));
  if (session) {
    return {};
  }
  if (breaker_ && session.error().code != Code::kCancelled) {
    breaker_->trip();
  }
  return session.error();
}

void Connection::note(const Error& error) {
  if (breaker_ && (error.code == Code::kTimeout || error.code == Code::kUnavailable)) {
    breaker_->trip();
  }
}

}  // namespace stoker::cache
