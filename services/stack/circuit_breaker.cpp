#include "services/stack/circuit_breaker.h"

#include <algorithm>

#include "services/contracts/cache/packing.h"

namespace stoker::cache {

CircuitBreaker::CircuitBreaker(const rpc::Endpoint& endpoint, FileSystem& files, const Clock& clock)
    : path_(endpoint.directory / (endpoint.name + ".breaker")), files_(files), clock_(clock) {}

CircuitBreaker::Verdict CircuitBreaker::admit() {
  const auto pause = load();
  if (!pause) {
    return Verdict::kCall;
  }
  // The clock restarts at boot, so a time too far ahead is one from an earlier boot.
  const Instant now = clock_.now();
  if (now < pause->until && pause->until <= now + kLongestPause) {
    return Verdict::kSkip;
  }
  pause_for(2 * std::clamp(pause->length, kFirstPause, kLongestPause / 2));
  return Verdict::kProbe;
}

void CircuitBreaker::trip() {
  if (!load()) {
    pause_for(kFirstPause);
  }
}

void CircuitBreaker::reset() {
  unshared_length_ = Duration::zero();
  // A file that stays costs only further probes.
  (void)files_.remove(path_);
}

std::optional<CircuitBreaker::Pause> CircuitBreaker::load() const {
  if (const Duration length = unshared_length_; length != Duration::zero()) {
    return Pause{unshared_until_, length};
  }
  const auto contents = read_file(files_, path_, Bytes{64});
  if (!contents) {
    return std::nullopt;
  }
  Unpacker in(*contents);
  return Pause{Instant(Duration(in.number<std::uint64_t>())), Duration(in.number<std::uint64_t>())};
}

void CircuitBreaker::pause_for(Duration length) {
  const Instant until = clock_.now() + length;
  const std::string contents =
      Packer()
          .number(static_cast<std::uint64_t>(until.time_since_epoch().count()))
          .number(static_cast<std::uint64_t>(length.count()))
          .take();
  const bool shared = files_.replace(path_, bytes_of(contents), Durability::kUnsynced).ok();
  unshared_until_ = until;
  unshared_length_ = shared ? Duration::zero() : length;
}

}  // namespace stoker::cache
