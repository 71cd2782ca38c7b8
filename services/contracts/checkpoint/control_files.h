#pragma once

#include <map>
#include <set>

#include "common/clock.h"
#include "services/contracts/checkpoint/manifest.h"

/// Readers for the files in a checkpoint directory's `.stoker` folder, which docs/formats.md
/// describes. Only a stager writes them. All of these functions block.
namespace stoker::checkpoint {

inline constexpr std::string_view kIdName = "id";
inline constexpr std::string_view kOwnerName = "owner";
inline constexpr std::string_view kRewindsName = "rewinds.json";
inline constexpr std::string_view kLeaseSuffix = ".lease";
inline constexpr Duration kDefaultLeaseTime = 8s;

/// Returns the directory's id, or an empty string if it has none yet. The id is made at the first
/// claim, so a directory that is deleted and made again gets a new one.
Result<std::string> read_directory_id(FileSystem& files, const Path& directory);
/// Returns the attempt that last claimed the directory, or an empty string if none has.
Result<std::string> read_owner(FileSystem& files, const Path& directory);
/// Returns the directory's rewinds, oldest first.
Result<std::vector<Rewind>> read_rewinds(FileSystem& files, const Path& directory);

/// The contents of a lease file, by which a stager says that an attempt is using a directory. The
/// lease holds for as long as the stager keeps rewriting the file.
struct Lease {
  /// The job has ended, and the stager is only writing what it left. Other jobs wait for that to
  /// finish, instead of being refused.
  bool is_finishing = false;
  Duration term = kDefaultLeaseTime;  ///< It lapses if it is not rewritten for this long.
  uint64_t written_at = 0;            ///< In nanoseconds since 1970.
  std::string host = {};
  pid_t pid = 0;
  /// Names the boot and the namespace in which `pid` means something.
  std::string pid_space = {};

  /// Returns a lease with this process's host and pid, and the present time.
  static Lease of_this_process(Duration term, bool is_finishing);
  /// Text that cannot be parsed, as after a power cut, gives a lease with default values.
  static Lease decode(std::string_view text);
  [[nodiscard]] std::string encode() const;
  [[nodiscard]] bool is_of_this_process() const;
  /// Describes the holder for messages, as in "the stager with process id 412 on node7".
  [[nodiscard]] std::string holder() const;
};

/// Tells live leases from lapsed ones by reading a directory's lease files repeatedly. It measures
/// time by its own clock, so hosts need not agree on the time. Not thread-safe.
class LeaseWatch {
 public:
  /// Watches every lease but those of `attempt`, and of `predecessor` if that is given. `files`
  /// must outlive the watch.
  LeaseWatch(FileSystem& files, Path directory, std::string attempt, std::string predecessor = {})
      : files_(files),
        directory_(std::move(directory)),
        attempt_(std::move(attempt)),
        predecessor_(std::move(predecessor)) {}

  /// A lease is undecided until it has been seen to change, or has stayed the same for its term.
  enum class Verdict : uint8_t { kUndecided, kLive, kLapsed };
  struct Observation {
    Path path;
    Lease lease;
    Verdict verdict = Verdict::kUndecided;
  };

  /// Reads the leases that are there now, and judges each by what earlier calls saw of it.
  Result<std::vector<Observation>> observe();
  /// Sleeps for a small part of the lease's term, as a pause between two calls of `observe`.
  static void pause(const Lease& lease);

 private:
  struct History {
    std::string text;
    Instant first_seen;
    Instant changed;
  };

  Verdict judge(const std::string& name, const std::string& text, const Lease& lease);

  FileSystem& files_;
  Path directory_;
  std::string attempt_;
  std::string predecessor_;
  std::map<std::string, History> history_;
  std::set<std::string> gone_;  ///< Leases that were listed, and had vanished when read.
};

}  // namespace stoker::checkpoint
