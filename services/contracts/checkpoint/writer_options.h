#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/clock.h"
#include "common/files/file_system.h"
#include "services/contracts/checkpoint/quality.h"
#include "services/contracts/job/job_label.h"

namespace stoker::checkpoint {

inline constexpr uint32_t kMaxSlots = 8;

/// Identifies a writer and gives its policy. The client sends it when it opens its session.
struct WriterOptions {
  /// Steps go to `directory/step-<n>`. A writer with none saves folders and files.
  std::optional<Path> directory = {};
  /// The attempt's id, which must be the same on every rank. A job of one rank may leave it empty,
  /// and `Writer::create` then makes one.
  std::string attempt = {};
  uint32_t rank = 0;
  uint32_t world_size = 1;
  uint64_t keep = 0;        ///< How many committed steps to keep; 0 keeps all.
  uint64_t keep_every = 0;  ///< Steps that are multiples of this are never pruned.
  /// If every slot is still being written to storage, skip the save instead of waiting for one.
  bool skip_when_behind = false;
  uint32_t slots = 2;  ///< How many slots the rank should have, memory permitting.
  /// How long a written part waits for the other ranks' parts, and how long storage may be unable
  /// to take steps before the job is told.
  Duration commit_timeout = std::chrono::minutes(10);
  /// How steps are ranked, and how many of the best are kept besides the `keep` newest.
  std::optional<Ranking> ranking = {};
  uint64_t keep_best = 0;
  /// `Writer::create` fills this in.
  job::JobLabel job = {};
};

Status validate(const WriterOptions& options);

}  // namespace stoker::checkpoint
