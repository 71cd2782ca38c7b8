#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/files/file_system.h"
#include "services/contracts/checkpoint/manifest.h"
#include "services/contracts/checkpoint/settled_steps.h"

namespace stoker::rpc {
class Channel;
}

/// Lists a directory of steps as plain data, from which `step_policy.h` makes its decisions. The
/// functions that take a file system block.
namespace stoker::checkpoint {

enum class StepStatus : uint8_t {
  kCommitted,
  kStaged,      ///< Every part is in the memory of this node or its peer, and it is not in storage.
  kWritten,     ///< Every part is durable, and nobody has finished the commit.
  kIncomplete,  ///< It was begun in storage, and some part is missing.
  kDamaged,     ///< Its manifest fails its checksum, or is of a newer format.
  kUnreadable,  ///< Storage gave an error, so nothing is known of it.
  kForeign,     ///< Stock DCP wrote it.
};

std::string_view to_string(StepStatus status);

/// A checkpoint that was found in storage or in memory. Unless it is `readable`, the only field of
/// `save` that is set is `step`.
struct Step {
  Path path;  ///< Its folder.
  StepStatus status = StepStatus::kIncomplete;
  SaveInfo save = {};
  Bytes size = {};
  NanSummary nans = {};
  /// Why it is damaged or unreadable. An incomplete step has one if it once was whole.
  std::optional<Error> problem = {};
  /// Its folder is a symbolic link, so its files are someone else's.
  bool is_link = false;
  /// One of its files is missing, or an earlier restore or verification found it damaged.
  bool is_known_damaged = false;
  /// When its manifest or its stock metadata was last modified, in nanoseconds since 1970. This is
  /// needed only to order stock DCP's steps, so it is 0 if the directory has none of those.
  uint64_t modified_at = 0;

  bool in_memory = false;  ///< Whether this node's stager or its peer holds any part of it.
  /// It is staged, and this node's stager is writing it for a job that has gone.
  bool is_left_behind = false;
  bool has_failed = false;          ///< It is staged, and its write will not be tried again.
  std::set<uint32_t> at_peer = {};  ///< The ranks whose parts the peer holds.
  /// The connection to the stager that listed it, if that is still open.
  std::weak_ptr<rpc::Channel> stager = {};

  /// Whether every part is there, so that Stoker can try to restore it.
  [[nodiscard]] bool readable() const { return status <= StepStatus::kWritten; }
};

/// Returns the status that users see. It is "diverged" for a readable step that has diverged.
std::string_view status_name(const Step& step);

/// What one directory holds.
struct Listing {
  std::vector<Step> steps;  ///< In the order of `sort_newest_first`.
  std::vector<Rewind> rewinds;
  /// The settled steps that are still there, if the listing was allowed to omit any.
  SettledSteps settled = {};
  /// Those of them that are not among `steps`, in rising order. If there are any, `steps` has the
  /// lowest settled step, and one that is newer than all of them.
  std::vector<int64_t> omitted = {};
  /// Among the listings of a job, the rank that made it, if that is not its position.
  std::optional<uint32_t> rank = {};
};

/// Returns the checkpoint in the folder `path` itself, if there is one.
Result<std::optional<Step>> find_stored_step(FileSystem& files, const Path& path);

/// Which folders a listing takes for steps.
enum class StepNames : uint8_t {
  kOwn,  ///< Only those with Stoker's own names, which are the ones that it may change.
  /// Also "checkpoint_12" and the like, or the directory itself if it is a checkpoint and holds no
  /// steps. Stoker only reads these.
  kAny,
};

/// What a listing may leave out, so that its cost grows neither with the steps nor with their
/// ranks.
struct ListingScope {
  enum class Depth : uint8_t {
    /// It reads only manifests. So it sees no step without one, no missing file, and nothing of
    /// what stock DCP wrote.
    kManifests,
    kFolders,  ///< It lists each step's folder too. A written step counts as incomplete.
    kIndexes,  ///< It also reads the indexes of a step that may be written.
  };
  using MayOmit = std::function<bool(int64_t step, size_t higher_steps)>;

  /// Returns a scope that omits as many settled steps as it can.
  static ListingScope recent(Depth depth = Depth::kIndexes) {
    return {depth, [](int64_t, size_t) { return true; }};
  }

  Depth depth = Depth::kIndexes;
  /// Says whether a settled step may go unopened. If this is empty, none does.
  MayOmit may_omit = {};
  /// Also opens each settled step whose folder has changed since, as when another program has saved
  /// over it. That takes a `stat` for each. An object store's folders have no dates.
  bool opens_changed = false;
};

/// Lists what storage holds in `directory`. One that does not exist gives an empty listing.
Result<Listing> list_directory(FileSystem& files, const Path& directory, StepNames names,
                               const ListingScope& scope = {});

/// Removes the names in a folder that `should_remove` picks.
Status remove_matching(FileSystem& files, const Path& folder,
                       const std::function<bool(const std::string&)>& should_remove);

/// Notes in a committed step's folder whether reading all of it found damage, so that it does not
/// count toward `keep`. A reader may not be allowed to write there, so a failure is no error.
void record_damage(FileSystem& files, const Step& step, bool is_damaged);

}  // namespace stoker::checkpoint
