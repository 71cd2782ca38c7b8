#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "checkpoint_stager/storage/step_store.h"

namespace stoker::checkpoint {

/// The lease that this stager shows in a directory for one rank of one attempt. Thread-safe.
class HeldLease {
 public:
  enum class Purpose : uint8_t { kNone, kSaving, kFinishing };

  HeldLease(StepStore& store, std::string attempt, Duration term)
      : store_(store), attempt_(std::move(attempt)), term_(term) {}

  /// Writes, renews or removes the lease, to suit what `wanted` says once it is this call's turn.
  /// It blocks.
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
