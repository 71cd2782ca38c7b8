#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "common/clock.h"
#include "common/files/file_system.h"
#include "services/rpc/endpoint.h"

namespace stoker {

/// Stops clients from waiting for a daemon that has stopped answering. Once a call has timed out,
/// the breaker trips, and calls fail at once for the length of a pause. One client then probes the
/// daemon, and either ends the pause or leaves a new one of twice the length.
///
/// The state is a file beside the daemon's sockets (see docs/formats.md), so every process on the
/// host shares it. A job may start hundreds of short-lived compilers, and they wait out one timeout
/// between them. A breaker that cannot write the file keeps its state to itself.
///
/// Thread-safe. It takes no locks, so a forked child may go on using it.
class CircuitBreaker {
 public:
  /// The length of the pause after a trip, and the length at which doubling stops.
  struct Pauses {
    Duration first;
    Duration longest;
  };

  /// How long a probe should wait for the daemon.
  static constexpr Duration kProbeTimeout = 100ms;

  CircuitBreaker(const rpc::Endpoint& endpoint, Pauses pauses);
  /// `files` and `clock` must outlive the breaker.
  CircuitBreaker(const rpc::Endpoint& endpoint, Pauses pauses, FileSystem& files,
                 const Clock& clock);

  /// Ends any shared pause. A daemon calls this when it starts, since the pause was caused by the
  /// daemon before it.
  static void clear(const rpc::Endpoint& endpoint, FileSystem& files);

  /// Returns whether the caller may call the daemon now. If a pause has just run out, this first
  /// runs `probe`, which should make a brief call and return whether the daemon answered.
  bool admit(const std::function<bool()>& probe);
  /// Reports that the daemon did not answer. Starts the first pause, unless already tripped.
  void trip();

 private:
  struct Pause {
    Instant until;
    Duration length;
  };

  /// The latest pause, which may have run out. Empty if the breaker has not tripped.
  std::optional<Pause> load() const;
  void pause_for(Duration length);

  const Path path_;
  const Pauses pauses_;
  FileSystem& files_;
  const Clock& clock_;
  /// The pause that could not be written to the file. A length of zero means that there is none.
  std::atomic<Instant> unshared_until_{};
  std::atomic<Duration> unshared_length_{};
};

}  // namespace stoker
