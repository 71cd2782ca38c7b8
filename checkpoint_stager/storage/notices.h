#pragma once

#include <optional>

#include "checkpoint_stager/storage/destination.h"

/// How stagers that share only storage tell each other that a rank's part will never come. A
/// notice is a courtesy: without it, the others fail at their commit timeout.
namespace stoker::checkpoint {

/// Says that `rank` has no part in `save`.
void post_refusal(FileSystem& files, const Path& notices, const SaveInfo& save, uint32_t rank,
                  const Refusal& refusal);
/// Says that `rank` has no part in `save`, nor in any later one of the attempt.
void post_departure(FileSystem& files, const Path& notices, const SaveInfo& save, uint32_t rank);
/// For a rank that had only lost its connection.
void withdraw_departure(FileSystem& files, const Path& notices, const std::string& attempt,
                        uint32_t rank);

std::optional<Refusal> find_refusal(FileSystem& files, const Path& notices, const SaveInfo& save);

/// Removes other attempts' notices, and those long before `committed`.
void remove_stale_notices(FileSystem& files, const Path& notices, const SaveInfo& committed);

Refusal departure_of(uint32_t rank);

}  // namespace stoker::checkpoint
