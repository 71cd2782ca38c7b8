#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "common/result.h"

namespace stoker {

using namespace std::chrono_literals;

using Duration = std::chrono::nanoseconds;
using Instant = std::chrono::steady_clock::time_point;
using WallTime = std::chrono::system_clock::time_point;

/// The source of time for policies such as expiry and retention, so that tests can move it. `now`
/// is monotonic, and `wall` is the calendar's time. Thread-safe.
class Clock {
 public:
  virtual ~Clock() = default;
  virtual Instant now() const = 0;
  virtual WallTime wall() const = 0;
};

class SystemClock final : public Clock {
 public:
  Instant now() const override { return std::chrono::steady_clock::now(); }
  WallTime wall() const override { return std::chrono::system_clock::now(); }
};

/// The moment at which a caller stops waiting. It always follows the real monotonic clock, and
/// never a `Clock` that a test moves.
class Deadline {
 public:
  /// The deadline that is `wait` from now. A wait too long to represent gives `never`.
  static Deadline after(Duration wait);
  static Deadline never() { return Deadline(Instant::max()); }

  bool is_never() const { return at_ == Instant::max(); }
  bool expired() const { return remaining() == Duration::zero(); }
  /// The time that is left, which is zero once the deadline has passed.
  Duration remaining() const;
  /// `remaining`, rounded up, in the form that poll(2) takes.
  int poll_timeout() const;

  auto operator<=>(const Deadline&) const = default;

 private:
  explicit Deadline(Instant at) : at_(at) {}
  Instant at_;
};

inline double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}
/// Converts seconds to a duration. A negative number gives zero, and one that is too large,
/// infinity included, gives the longest duration.
Duration from_seconds(double seconds);
/// Formats a duration for people, rounded: "250 ms", "1.5 s", "2 h".
std::string to_string(Duration duration);
/// Reads "250ms", "1.5 s", "10 min", "2h" and "7d". A bare number is seconds.
Result<Duration> parse_duration(std::string_view text);

}  // namespace stoker
