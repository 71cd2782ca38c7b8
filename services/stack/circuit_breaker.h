#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "common/clock.h"
#include "common/files/file_system.h"
#include "services/rpc/endpoint.h"

namespace stoker::cache {

/// Keeps clients away from a cache that has stopped answering. Its state is a file beside the
/// endpoint, so that a job's many short-lived processes wait out one deadline between them and not
/// one each. Thread-safe, and takes no locks, so a forked child may use it.
class CircuitBreaker {
 public:
  enum class Verdict : std::uint8_t {
    kCall,
    kSkip,
    kProbe,  ///< Try a brief call, and `reset` if it works. The next pause has already begun.
  };

  static constexpr Duration kFirstPause = 1s;
  static constexpr Duration kLongestPause = 60s;

  CircuitBreaker(const rpc::Endpoint& endpoint, FileSystem& files, const Clock& clock);

  Verdict admit();
  void trip();
  void reset();

 private:
  struct Pause {
    Instant until;
    Duration length;
  };

  std::optional<Pause> load() const;
  void pause_for(Duration length);

  const Path path_;
  FileSystem& files_;
  const Clock& clock_;
  /// The pause that could not be written to the file, if its length is not zero.
  std::atomic<Instant> unshared_until_{};
  std::atomic<Duration> unshared_length_{};
};

}  // namespace stoker::cache
