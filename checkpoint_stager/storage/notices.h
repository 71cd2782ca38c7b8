#pragma once

#include <functional>
#include <optional>
#include <thread>

#include "checkpoint_stager/storage/destination.h"

/// A notice is a small file by which a stager tells those on other nodes that a rank's part will
/// never come, or how a commit is going. It only saves time: without it, they wait for a timeout or
/// repeat some work. So these functions ignore errors. All of them block, and `notices` is
/// `Destination::notice_folder`.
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

/// Says that a stager has tried to commit the part's save and could not, so that others try at
/// once.
void post_resignation(FileSystem& files, const Path& notices, const PartName& part);
/// Whether a notice says that `save` can never commit, or that a stager has resigned from it.
bool has_bad_news(FileSystem& files, const Path& notices, const SaveInfo& save);

/// One stager's turn at committing a save whose parts are all there. While it lasts, a notice tells
/// other stagers to wait. This only saves work: any number may commit a save at once, since they
/// write the same bytes.
class CommitTurn {
 public:
  /// How long another stager's turn is waited for.
  struct Terms {
    Duration silence;  ///< A notice that is not rewritten for this long is a dead stager's.
    Duration longest;  ///< A turn that lasts this long is a stuck stager's.
  };

  /// Waits until no other stager has a turn, and takes it. It gives up once `is_needless` returns
  /// true. `files` must outlive it.
  CommitTurn(FileSystem& files, const Path& notices, const PartName& part, Terms terms,
             const std::function<bool()>& is_needless);
  ~CommitTurn() { withdraw(); }
  CommitTurn(const CommitTurn&) = delete;
  CommitTurn& operator=(const CommitTurn&) = delete;

 private:
  void renew_until_stopped(const std::stop_token& stop, Duration period);
  void withdraw();

  FileSystem& files_;
  const Path path_;
  bool is_posted_ = false;
  std::jthread renewer_;
};

/// Removes other attempts' notices, and this attempt's for saves long before `committed`.
void remove_stale_notices(FileSystem& files, const Path& notices, const SaveInfo& committed);

/// Returns the refusal of a save that `rank` left too early to take part in.
Refusal departure_of(uint32_t rank);

}  // namespace stoker::checkpoint
