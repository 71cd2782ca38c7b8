#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "checkpoint_stager/storage/step_store.h"

namespace stoker::checkpoint {

/// The lease file that this stager keeps in a directory for one rank of one attempt. Thread-safe.
/// Destroying it leaves the file to lapse.
class HeldLease {
 public:
  /// `kSaving` is for a live job, and turns rivals away. `kFinishing` is for the last writes of a
  /// job that has gone, and makes others wait.
  enum class Purpose : uint8_t { kNone, kSaving, kFinishing };

  HeldLease(StepStore& store, std::string attempt, Duration term)
      : store_(store), attempt_(std::move(attempt)), term_(term) {}

  /// Writes, renews or removes the lease file, as `wanted` says. It calls `wanted` under its lock,
  /// so that a call that had to wait does not act on an outdated answer. It blocks.
  Status update(const std::function<Purpose()>& wanted);
  [[nodiscard]] bool is_held() const { return purpose_ != Purpose::kNone; }

 private:
  StepStore& store_;
  const std::string attempt_;
  const Duration term_;
  std::mutex mutex_;
  std::atomic<Purpose> purpose_ = Purpose::kNone;
  Path path_;
  std::optional<Instant> written_;
};

}  // namespace stoker::checkpoint
