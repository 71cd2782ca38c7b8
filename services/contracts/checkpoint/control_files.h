#pragma once

#include <map>
#include <set>

#include "common/clock.h"
#include "services/contracts/checkpoint/manifest.h"

/// Reads the files in a directory's `.stoker` folder, which docs/formats.md describes. Only a
/// stager writes them.
namespace stoker::checkpoint {

inline constexpr std::string_view kIdName = "id";
inline constexpr std::string_view kOwnerName = "owner";
inline constexpr std::string_view kRewindsName = "rewinds.json";
inline constexpr std::string_view kLeaseSuffix = ".lease";
inline constexpr Duration kDefaultLeaseTime = 8s;

/// The directory's random id, or nothing if it has none.
Result<std::string> read_directory_id(FileSystem& files, const Path& directory);
/// The attempt that last claimed the directory, or nothing.
Result<std::string> read_owner(FileSystem& files, const Path& directory);
/// Oldest first.
Result<std::vector<Rewind>> read_rewinds(FileSystem& files, const Path& directory);

/// A stager's statement that an attempt is using a directory. It holds while it is rewritten.
struct Lease {
  /// The job has ended, and the stager is only writing what it left. Others wait for that.
  bool is_finishing = false;
  Duration term = kDefaultLeaseTime;
  uint64_t written_at = 0;  ///< In nanoseconds since 1970.
  std::string host = {};
  pid_t pid = 0;
  /// Names the boot and the namespace in which `pid` means something.
  std::string pid_space = {};

  /// As this process would write it now.
  static Lease of_this_process(Duration term, bool is_finishing);
  /// What cannot be read, as after a power cut, keeps its default.
  static Lease decode(std::string_view text);
  [[nodiscard]] std::string encode() const;
  /// Such as "the stager with process id 412 on node7".
  [[nodiscard]] std::string holder() const;
};

/// Tells live leases from lapsed ones by looking at them again and again. It measures time by its
/// own clock, so hosts need not agree on it. Not thread-safe.
class LeaseWatch {
 public:
  /// It ignores the leases of `attempt`.
  LeaseWatch(FileSystem& files, Path directory, std::string attempt)
      : files_(files), directory_(std::move(directory)), attempt_(std::move(attempt)) {}

  enum class Verdict : uint8_t { kUndecided, kLive, kLapsed };
  struct Observation {
    Path path;
    Lease lease;
    Verdict verdict = Verdict::kUndecided;
  };

  /// The leases that are there now.
  Result<std::vector<Observation>> observe();
  /// Sleeps until another look is worthwhile.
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
  std::map<std::string, History> history_;
  std::set<std::string> gone_;
};

}  // namespace stoker::checkpoint
