#pragma once

#include <map>

#include "checkpoint_stager/save/attempt.h"

namespace stoker::checkpoint {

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
