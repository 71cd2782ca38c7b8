#include "services/client/cache/connection.h"

#include <algorithm>

#include "services/schema/cache.capnp.h"

namespace stoker::cache {
Connection::Connection(const rpc::ChannelOptions& options, Duration timeout, Guard guard)
    : channel_(options), timeout_(timeout) {
  if (guard == Guard::kBreaker) {
    breaker_.emplace(options.endpoint, kPauses);
  }
}

Status Connection::admit() {
  if (!breaker_ || breaker_->admit([this] { return probe(); })) {
    return {};
  }
  return fail(Code::kUnavailable,
              "stoker-cache failed to answer recently and is being left alone for a while; see "
              "`stoker status`");
}

bool Connection::probe() {
  // A ping is answered by the daemon's event loop, which may be well while its store is stuck.
  // Empty requests go through the same threads as real ones. Both kinds are sent, because a stalled
  // disk can hang writes and leave reads working.
  const Deadline deadline = Deadline::after(std::min(CircuitBreaker::kProbeTimeout, timeout_));
  rpc::Request<schema::CacheGet> get;
  rpc::Request<schema::CachePut> put;
  return channel_.call<schema::CacheGet>(get, deadline) &&
         channel_.call<schema::CachePut>(put, deadline);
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

void Connection::report_failure(const Error& error) {
  if (breaker_ && (error.code == Code::kTimeout || error.code == Code::kUnavailable)) {
    breaker_->trip();
  }
}

}  // namespace stoker::cache
