#pragma once

#include <optional>

#include "checkpoint_stager/storage/destination.h"

/// A notice is a small file by which a stager tells those on other nodes that a rank's part will
/// never come. It only saves time: without it, they fail at their commit timeout. So these
/// functions ignore errors. All of them block, and `notices` is `Destination::notice_folder`.
namespace stoker::checkpoint {

/// Says that `rank` has no part in `save`.
void post_refusal(FileSystem& files, const Path& notices, const SaveInfo& save, uint32_t rank,
                  const Refusal& refusal);
/// Says that `rank` has no part in `save`, nor in any later one of the attempt.
void post_departure(FileSystem& files, const Path& notices, const SaveInfo& save, uint32_t rank);
/// Removes the notice of departure of a rank that had only lost its connection, and is back.
void withdraw_departure(FileSystem& files, const Path& notices, const std::string& attempt,
                        uint32_t rank);

/// Returns why `save` can never commit, if a notice says so.
std::optional<Refusal> find_refusal(FileSystem& files, const Path& notices, const SaveInfo& save);

/// Removes other attempts' notices, and this attempt's for saves long before `committed`.
void remove_stale_notices(FileSystem& files, const Path& notices, const SaveInfo& committed);

/// Returns the refusal of a save that `rank` left too early to take part in.
Refusal departure_of(uint32_t rank);

}  // namespace stoker::checkpoint
