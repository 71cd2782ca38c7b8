#pragma once

#include <optional>
#include <vector>

#include "checkpoint_stager/sharing/stored_part.h"

/// Decides how to lay a part out in several files, so that it shares some with an earlier part.
/// These functions go by fingerprints alone, and touch no storage.
namespace stoker::checkpoint {

/// Fewer bytes than these are never given a file of their own.
inline constexpr Bytes kLeastShared = mebibytes(1);

/// How one part is divided among files. They are numbered in order, the written ones first.
struct Split {
  /// A file to write, as runs of the slot laid end to end. Each run starts at a page's edge, and
  /// all but the last end at one, so they can go straight from the slot to a disk.
  struct Written {
    struct Run {
      uint64_t offset = 0;
      uint64_t size = 0;
    };
    std::vector<Run> runs;
    uint64_t size = 0;
  };

  /// The first has what has changed. If there is a second, it has unchanged tensors whose old file
  /// is mostly out of date, so that later saves can share them.
  std::vector<Written> written;
  std::vector<uint32_t> shared;  ///< Files of the earlier part, by their numbers there.
  Layout layout;                 ///< Where everything lies in these files. It says nothing of NaNs.
};

/// Whether a split might pay, judged before the slot is framed. A tensor whose checksum the client
/// did not give is taken to be unchanged if `expects_unchanged` is set.
bool may_split(const StoredPart& earlier, const Plan& plan, const Checksums& checksums,
               bool expects_unchanged);

/// Splits the part that lies in a slot as `in_slot` says. Returns nothing if that would not pay.
///
/// A file is shared only while at least half of it is in use. So a step takes at most about twice
/// its size, and no more is written again than has changed.
std::optional<Split> plan_split(const StoredPart& earlier, std::span<const Item> items,
                                const Layout& in_slot);

}  // namespace stoker::checkpoint
