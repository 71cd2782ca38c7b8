#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <thread>

#include "services/client/cache/connection.h"
#include "services/contracts/cache/wire.h"

namespace stoker::cache {

/// A lease from the moment it is asked for. It is given up on destruction whether or not it was
/// granted, since a grant can cross a request that was abandoned.
struct Lease::Held {
  using Answer = schema::CacheLease::Outcome;

  Held(std::shared_ptr<Connection> connection, const KeyView& key);
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held();

  /// Once granted, a thread renews the lease, so the daemon can tell a slow builder from a stopped
  /// one.
  Result<Answer> ask(std::chrono::milliseconds wait);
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
