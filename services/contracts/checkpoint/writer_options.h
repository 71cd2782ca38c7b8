#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/clock.h"
#include "common/files/file_system.h"

namespace stoker::checkpoint {

inline constexpr uint32_t kMaxSlots = 8;

/// Who a writer is and what it wants, as the client states it and the stager holds it.
struct WriterOptions {
  /// Steps go to `directory/step-<n>`. A writer with none saves folders and files.
  std::optional<Path> directory = {};
  /// The same on every rank. It may be left empty if there is one.
  std::string attempt = {};
  uint32_t rank = 0;
  uint32_t world_size = 1;
  uint64_t keep = 0;        ///< How many committed steps to keep; 0 keeps all.
  uint64_t keep_every = 0;  ///< Multiples of this are kept besides.
  bool skip_when_behind = false;
  uint32_t slots = 2;
  /// How long a written part waits for the other ranks', and how far storage may fall behind.
  Duration commit_timeout = std::chrono::minutes(10);
};

Status validate(const WriterOptions& options);

}  // namespace stoker::checkpoint
