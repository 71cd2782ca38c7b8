#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "stoker/compiler.h"

namespace stoker::compile {

enum class JobId : std::uint64_t {};

/// Who a job's turn is charged to: a user, and one of that user's clients.
using Owner = std::pair<uid_t, std::string>;

/// Decides which job starts next: one of the highest priority; then of the user, and that user's
/// client, with the fewest running; then of the client served longest ago; then the oldest.
/// Not thread-safe.
class JobQueue {
 public:
  /// A lower id is an older job.
  void push(JobId id, const Owner& owner, BuildPriority priority);
  /// Does nothing if the job's priority is as high already.
  void raise(JobId id, BuildPriority priority);
  /// The next of those that fit, or of all. It counts as running until it is removed.
  std::optional<JobId> pop(const std::function<bool(JobId)>& fits = {});
  /// Makes a running job wait again.
  void put_back(JobId id);
  /// Forgets a job, waiting or running.
  void remove(JobId id);

  std::size_t waiting() const { return waiting_.size(); }

 private:
  struct Entry {
    Owner owner;
    BuildPriority priority;
  };
  struct Account {
    std::size_t jobs = 0;
    std::size_t running = 0;
    std::uint64_t last_turn = 0;
  };

  std::map<JobId, Entry> waiting_;
  std::map<JobId, Entry> running_;
  std::map<Owner, Account> accounts_;
  std::uint64_t turns_ = 0;
};

}  // namespace stoker::compile
