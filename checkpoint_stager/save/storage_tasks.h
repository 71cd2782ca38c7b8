#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "checkpoint_stager/save/staged_save.h"
#include "checkpoint_stager/storage/commit.h"

/// The bridge between the loop and the storage queues. Each function is called on the loop, copies
/// what it needs, does its blocking work in the directory's queue, and reports back on the loop.
namespace stoker::checkpoint {

/// The state of an attempt that its queued tasks need. It is shared between the loop and the
/// queues' threads, since it may change while a task waits for its turn.
struct AttemptFlags {
  explicit AttemptFlags(Duration timeout) : commit_timeout(timeout) {}

  const Duration commit_timeout;
  /// Some rank has a session here.
  std::atomic<bool> is_live = false;
  /// Rank 0 has been here, which makes this the stager that commits, unless another takes over.
  std::atomic<bool> has_first_rank = false;
  /// Every rank has been here, so no other stager takes part.
  std::atomic<bool> is_all_here = false;
  /// The sequence number of the last save to be written whose step is lower than its forerunner's.
  std::atomic<uint64_t> last_step_back = 0;
  /// Its object store is away, so tasks fail at once and tie up no slot.
  std::atomic<bool> is_store_away = false;
  /// The steps that earlier attempts left incomplete have been removed, which is done once.
  std::atomic<bool> has_swept = false;
  /// Ranks write side by side, and then take turns at the commit, so that only one of them does it.
  std::mutex committing;
  /// These are guarded by `committing`.
  StepDescriber describer;
  uint64_t commits = 0;
};

/// The same for this node's parts of one save.
struct RoundFlags {
  /// How many of them are queued or being written. Until none is, the save cannot be whole.
  std::atomic<int> writes = 0;
  /// The next task that finds them all written looks for the other ranks' parts and commits, even
  /// if that is another stager's job.
  std::atomic<bool> takes_over = false;
};

/// The flags that a task for one save works with.
struct TaskFlags {
  std::shared_ptr<AttemptFlags> attempt;
  std::shared_ptr<RoundFlags> round;
};

/// The callbacks of `queue_write`, which run on the loop.
struct WriteReports {
  std::function<void(const Status&)> on_written;
  /// Is called after `on_written`, if the write succeeded. If this stager committed the step, it
  /// has pruned the old ones by then.
  std::function<void(const CommitStatus&)> on_commit_tried;
};

/// Starts the save's write, and then tries its commit.
void queue_write(StagerContext& context, StagedSave& save, TaskFlags flags, WriteReports reports);

/// Tries the commit again, for a save whose part has been written. Unless `may_commit` is set, it
/// only finds out where the save stands.
void queue_commit(StagerContext& context, const StagedSave& save, bool may_commit, TaskFlags flags,
                  std::function<void(const CommitStatus&)> report);

/// Renews or removes the claim's lease four times in each term, for as long as anything else refers
/// to the claim.
void keep_lease(StagerContext& context, const std::shared_ptr<Claim>& claim);

/// Tells the claim that its rank has gone, and updates its lease without waiting for the timer.
void release_claim(StagerContext& context, const std::shared_ptr<Claim>& claim);

}  // namespace stoker::checkpoint
