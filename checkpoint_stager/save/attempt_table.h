#pragma once

#include <map>

#include "checkpoint_stager/save/attempt.h"

namespace stoker::checkpoint {

/// The attempts that have a rank or some work on this node. For the loop's thread only.
class AttemptTable {
 public:
  explicit AttemptTable(StagerContext& context) : context_(context) {}

  /// Makes it if need be. It lasts for as long as something else holds it.
  std::shared_ptr<Attempt> find(const WriterOptions& writer);
  /// Has the jobs that have left that directory try now to store what they could not, with the
  /// credentials of whoever is about to use it.
  void flush_departed(const DirectoryView& directory);
  /// Has every job's newest step tried now.
  void flush_all();
  [[nodiscard]] bool any_in_outage();

 private:
  std::vector<std::shared_ptr<Attempt>> all();

  StagerContext& context_;
  /// By directory and attempt id.
  std::map<std::pair<Path, std::string>, std::weak_ptr<Attempt>> attempts_;
};

}  // namespace stoker::checkpoint
