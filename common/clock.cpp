#include "common/clock.h"

#include <algorithm>
#include <array>
#include <limits>

#include "common/quantity.h"

namespace stoker {

Deadline Deadline::after(Duration wait) {
  const Instant now = std::chrono::steady_clock::now();
  return wait >= Instant::max() - now ? never() : Deadline(now + wait);
}

Duration Deadline::remaining() const {
  return std::max(Duration::zero(), at_ - std::chrono::steady_clock::now());
}

int Deadline::poll_timeout() const {
  if (is_never()) {
    return -1;
  }
  const Duration longest = std::chrono::milliseconds(std::numeric_limits<int>::max());
  return static_cast<int>(
      std::chrono::ceil<std::chrono::milliseconds>(std::min(remaining(), longest)).count());
}

Duration from_seconds(double seconds) {
  const double nanoseconds = std::max(0.0, seconds * 1e9);
  return nanoseconds < 0x1p63 ? Duration(static_cast<Duration::rep>(nanoseconds)) : Duration::max();
}

std::string to_string(Duration duration) {
  const double seconds = to_seconds(duration);
  if (duration >= 1h) {
    return fmt::format("{:.4g} h", seconds / 3600);
  }
  if (duration >= 2min) {
    return fmt::format("{:.3g} min", seconds / 60);
  }
  return duration >= 999500us ? fmt::format("{:.3g} s", seconds)
                              : fmt::format("{:.3g} ms", seconds * 1e3);
}

Result<Duration> parse_duration(std::string_view text) {
  static constexpr auto kUnits = std::to_array<Unit>({{"ms", 1e6},
                                                      {"", 1e9},
                                                      {"s", 1e9},
                                                      {"m", 60e9},
                                                      {"min", 60e9},
                                                      {"h", 3600e9},
                                                      {"d", 86400e9}});
  if (const auto nanoseconds = parse_quantity(text, kUnits)) {
    return Duration(static_cast<Duration::rep>(*nanoseconds));
  }
  return fail(Code::kInvalidArgument, R"("{}" is not a duration; write it like "30s" or "10 min")",
              text);
}

}  // namespace stoker
