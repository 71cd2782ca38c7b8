#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/files/file_system.h"
#include "services/contracts/checkpoint/manifest.h"

namespace stoker::rpc {
class Channel;
}

/// What a directory of steps holds, as plain data. `step_policy.h` decides from this alone.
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

/// A checkpoint that was found. Unless it is `readable`, `save` holds only its step.
struct Step {
  Path path;
  StepStatus status = StepStatus::kIncomplete;
  SaveInfo save = {};
  Bytes size = {};
  NanSummary nans = {};
  /// Why it is damaged or unreadable. An incomplete step has one if it once was whole.
  std::optional<Error> problem = {};
  /// Its folder is a symbolic link, so its files are someone else's.
  bool is_link = false;
  /// A file of it is missing, or an earlier restore or verification found it damaged.
  bool is_known_damaged = false;
  /// When its manifest or its stock metadata was last changed. It is 0 unless stock DCP wrote some
  /// step of the directory, since only those have no better date.
  uint64_t modified_at = 0;

  bool in_memory = false;  ///< Whether this node's stager or its peer holds any part of it.
  std::set<uint32_t> at_peer = {};  ///< The ranks whose parts the peer holds.
  /// The connection to the stager that listed it, if that is still open.
  std::weak_ptr<rpc::Channel> stager = {};

  [[nodiscard]] bool readable() const { return status <= StepStatus::kWritten; }
};

/// The status that users see, which is "diverged" for a readable step that has.
std::string_view status_name(const Step& step);

struct Listing {
  std::vector<Step> steps;  ///< In the order of `sort_newest_first`.
  std::vector<Rewind> rewinds;
};

/// The checkpoint in the folder `path` itself, if there is one.
Result<std::optional<Step>> find_stored_step(FileSystem& files, const Path& path);

enum class StepNames : uint8_t {
  kOwn,  ///< Only "step-<n>", which Stoker may change.
  kAny,  ///< Also "checkpoint_12" and the like, or else the directory itself. These are only read.
};

/// What storage holds in `directory`, which need not exist.
Result<Listing> list_directory(FileSystem& files, const Path& directory, StepNames names);

/// Notes in a committed step's folder whether reading all of it found damage, so that it does not
/// count toward `keep`. A reader may not be allowed to write there, so a failure is no error.
void record_damage(FileSystem& files, const Step& step, bool is_damaged);

}  // namespace stoker::checkpoint
