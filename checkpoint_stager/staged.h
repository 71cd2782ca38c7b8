#pragma once

#include <memory>
#include <optional>

#include "checkpoint_stager/destination.h"
#include "checkpoint_stager/image.h"
#include "common/clock.h"

namespace stoker::checkpoint {

/// One rank's sealed save. For the loop's thread only.
struct Staged {
  enum class Phase : uint8_t {
    kHeld,  ///< In memory only.
    kWriting,
    kWritten,  ///< Its part is in storage, awaiting the other ranks'.
    kCommitted,
    kRefused,
  };

  SaveInfo info;
  uint32_t rank = 0;
  Destination destination;
  Instant sealed_at;
  std::shared_ptr<Image> image;  ///< Null once its slot has been taken back.
  Phase phase = Phase::kHeld;
  Refusal refusal = {};
  bool resubmitted = false;  ///< Another job may have saved its step while it had no stager.
  bool complete = false;     ///< Every rank is known to have sealed it.
  /// A write of it is queued or running. That can outlast a refusal.
  bool in_lane = false;
  unsigned borrowers = 0;

  [[nodiscard]] bool ended() const { return phase >= Phase::kCommitted; }
  /// Whether another thread is using its slot.
  [[nodiscard]] bool busy() const { return image && (in_lane || !image->framed()); }
};

}  // namespace stoker::checkpoint
