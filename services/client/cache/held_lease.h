#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <thread>

#include "services/client/cache/connection.h"
#include "services/contracts/cache/wire.h"

namespace stoker::cache {

/// The state behind a `Lease`, from the moment that it is first asked for. Its destructor tells the
/// daemon to release the lease even if no grant was seen, since the daemon may have granted a
/// request that this client had stopped waiting for. Not thread-safe.
struct Lease::Held {
  using Answer = schema::CacheLease::Outcome;

  Held(std::shared_ptr<Connection> connection, const KeyView& key);
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held();

  /// Asks for the lease, waiting up to `wait` if another client holds it. Once it is granted, a
  /// thread renews it until destruction, so that the daemon can tell a slow builder from a stopped
  /// one.
  Result<Answer> ask(std::chrono::milliseconds wait);
  /// Whether this is a forked child's copy, which must be neither used nor destroyed.
  bool inherited_by_fork() const;

 private:
  template <class Method>
  rpc::Request<Method> request() const;
  void renew(const std::stop_token& stop, Duration period);

  const std::shared_ptr<Connection> connection_;
  const std::string space_;
  const std::string name_;
  const std::uint64_t token_;
  const pid_t owner_;
  std::jthread renewer_;
};

}  // namespace stoker::cache
