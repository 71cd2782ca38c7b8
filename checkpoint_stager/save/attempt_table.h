#pragma once

#include <map>

#include "checkpoint_stager/save/attempt.h"

namespace stoker::checkpoint {

/// A job that has gone, and whose last steps this stager is still writing. All of them are whole in
/// this node's memory, so its restart can go on without waiting for storage.
struct Predecessor {
  std::string attempt;
  QueueName queue;
  uint64_t saved_at = 0;  ///< That of the newest step that it may yet commit, or 0.
  /// One of its steps must be stored before the restart saves, since the restart's steps are no
  /// substitute for it: `keep_every` keeps it, or the peer holds it and could not write theirs.
  bool must_finish_first = false;
};

/// The attempts that have a rank or some unfinished work on this node. Use it only on the loop's
/// thread.
class AttemptTable {
 public:
  explicit AttemptTable(StagerContext& context) : context_(context) {}

  /// Returns the writer's attempt, and makes it if it is new. The table does not keep it alive.
  std::shared_ptr<Attempt> find(const WriterOptions& writer);
  /// Has the jobs that have left that directory try now to store what they still have in memory.
  /// They may use the view's credentials, which belong to whoever is about to use the directory.
  void flush_departed(const DirectoryView& directory);
  /// Returns the directory's predecessor, if it has one and no other attempt but `except` has saves
  /// under way there.
  std::optional<Predecessor> find_predecessor(std::string_view directory_identity,
                                              std::string_view except = {});
  /// If a job has left a step for that directory which storage has refused so far, returns why.
  std::optional<Error> find_stranded_step(std::string_view directory_identity);
  /// Calls `Attempt::take_over_commits` for every job.
  void take_over_commits();
  /// Sends every job's newest step to storage now, even if the job is waiting out an outage.
  void flush_all();
  [[nodiscard]] bool any_in_outage();

 private:
  std::vector<std::shared_ptr<Attempt>> all();

  StagerContext& context_;
  /// By directory and attempt id.
  std::map<std::pair<Path, std::string>, std::weak_ptr<Attempt>> attempts_;
};

}  // namespace stoker::checkpoint
