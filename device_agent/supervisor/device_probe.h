#pragma once

#include <future>
#include <optional>

#include "common/clock.h"
#include "device_agent/backends/backend.h"

namespace stoker::agent {

/// Asks a back end whether one of its devices works. NVIDIA's driver can block for seconds while
/// another process is in it, and for ever on a broken GPU, so it is asked on a thread of its own.
/// Other back ends are promised a single thread, and are asked on the caller's. Not thread-safe.
class DeviceProbe {
 public:
  using Answer = Result<StokerDeviceInfo>;

  /// The back end and the clock must outlive it.
  DeviceProbe(const StokerBackend& backend, uint32_t ordinal, const Clock& clock)
      : backend_(backend), ordinal_(ordinal), clock_(clock) {}
  DeviceProbe(const DeviceProbe&) = delete;
  DeviceProbe& operator=(const DeviceProbe&) = delete;
  ~DeviceProbe();

  /// Asks on this thread, however long that takes.
  Answer ask_here() const;
  /// Asks afresh, and waits briefly for the answer. Returns nothing if the driver is slower.
  std::optional<Answer> ask();
  /// Never waits. Returns the answer to the last question, if that has come, and then asks again.
  /// A driver's long silence counts as a failure.
  std::optional<Answer> poll();

 private:
  bool has_own_thread() const { return &backend_ == cuda_backend(); }
  void start();
  /// Takes the pending answer, if it comes within `patience` of its question.
  std::optional<Answer> collect(Duration patience);

  const StokerBackend& backend_;
  const uint32_t ordinal_;
  const Clock& clock_;
  std::future<Answer> pending_;
  Instant asked_at_{};
};

}  // namespace stoker::agent
