#include "services/stack/circuit_breaker.h"

#include <algorithm>

#include "services/contracts/cache/packing.h"

namespace stoker {
namespace {

const SystemClock kBreakerClock;

Path breaker_file(const rpc::Endpoint& endpoint) {
  return endpoint.directory / (endpoint.name + ".breaker");
}

}  // namespace

CircuitBreaker::CircuitBreaker(const rpc::Endpoint& endpoint, Pauses pauses)
    : CircuitBreaker(endpoint, pauses, local_file_system(), kBreakerClock) {}

CircuitBreaker::CircuitBreaker(const rpc::Endpoint& endpoint, Pauses pauses, FileSystem& files,
                               const Clock& clock)
    : path_(breaker_file(endpoint)), pauses_(pauses), files_(files), clock_(clock) {}

void CircuitBreaker::clear(const rpc::Endpoint& endpoint, FileSystem& files) {
  (void)files.remove(breaker_file(endpoint));
}

bool CircuitBreaker::admit(const std::function<bool()>& probe) {
  const auto pause = load();
  if (!pause) {
    return true;
  }
  // The monotonic clock restarts at boot, so a pause that ends too far ahead is from an earlier
  // boot, and counts as over.
  const Instant now = clock_.now();
  if (now < pause->until && pause->until <= now + pauses_.longest) {
    return false;
  }
  // The next pause begins before the probe, so that other clients do not all probe as well.
  pause_for(
      std::min(2 * std::clamp(pause->length, pauses_.first, pauses_.longest), pauses_.longest));
  if (!probe()) {
    return false;
  }
  unshared_length_ = Duration::zero();
  // If the file cannot be removed, clients only go on probing.
  (void)files_.remove(path_);
  return true;
}

void CircuitBreaker::trip() {
  if (!load()) {
    pause_for(pauses_.first);
  }
}

std::optional<CircuitBreaker::Pause> CircuitBreaker::load() const {
  if (const Duration length = unshared_length_; length != Duration::zero()) {
    return Pause{unshared_until_, length};
  }
  const auto contents = read_file(files_, path_, Bytes{64});
  if (!contents) {
    return std::nullopt;
  }
  cache::Unpacker in(*contents);
  return Pause{Instant(Duration(in.number<std::uint64_t>())), Duration(in.number<std::uint64_t>())};
}

void CircuitBreaker::pause_for(Duration length) {
  const Instant until = clock_.now() + length;
  const std::string contents =
      cache::Packer()
          .number(static_cast<std::uint64_t>(until.time_since_epoch().count()))
          .number(static_cast<std::uint64_t>(length.count()))
          .take();
  const bool shared = files_.replace(path_, bytes_of(contents), Durability::kUnsynced).ok();
  unshared_until_ = until;
  unshared_length_ = shared ? Duration::zero() : length;
}

}  // namespace stoker
