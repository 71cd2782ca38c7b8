#pragma once

#include <string>
#include <string_view>

#include "common/bytes.h"
#include "services/contracts/job/job_totals.h"

/// A job as the host keeps it, and the text of its two files, which docs/formats.md describes.
namespace stoker::job {

/// A record or a report gives this many attempts one by one. Earlier ones are only in the totals.
inline constexpr std::size_t kMostAttemptsKept = 100;
/// Neither file of a record can grow beyond this.
inline constexpr Bytes kLargestRecordFile = mebibytes(1);

enum class JobState : std::uint8_t {
  kRunning,
  kHung,      ///< It hangs, and has no restart left.
  kFinished,  ///< Its last attempt succeeded.
  kFailed,
  kStopped,  ///< By a signal that `stoker run` passed on.
  kKilled,   ///< `stoker run` itself was killed, or the host went down.
};

std::string_view name_of(JobState state);

struct StoredJob {
  /// Its `attempts` are only the newest, and follow those of `earlier`.
  JobRecord record;
  AttemptTotals earlier;
  WallTime updated_at;
  /// Whether its `stoker run` is still running.
  bool is_live = false;
  /// Whether the command and the exceptions are filled in. They are not for another user's job.
  bool has_private_text = false;

  AttemptTotals totals() const;
  JobState state() const;
  /// Returns the newest kept attempt that failed, or null.
  const AttemptRecord* last_failure() const;
};

/// Cuts a job's name to at most 128 bytes, and replaces what is not UTF-8, as labels require.
std::string bounded_name(std::string_view name);

/// The public file holds all that other users may see. The private one holds the command and the
/// exceptions, which may have secrets in them.
std::string encode_public(const StoredJob& job);
std::string encode_private(const StoredJob& job);

/// The error is `Corrupt`, or `Unsupported` for a later version. The user is left for the caller
/// to fill in from the file's owner, since anyone could write any name in a file.
Result<StoredJob> decode_public(std::string_view text);
/// Adds the private text to a job that `decode_public` gave. On an error it changes nothing.
Status decode_private(std::string_view text, StoredJob& job);

}  // namespace stoker::job
