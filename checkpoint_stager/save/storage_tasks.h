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
  /// Some rank has a session here.
  std::atomic<bool> is_live = false;
  /// Its object store is away, so tasks fail at once and tie up no slot.
  std::atomic<bool> is_store_away = false;
  /// The steps that earlier attempts left incomplete have been removed, which is done once.
  std::atomic<bool> has_swept = false;
  /// Ranks write side by side, and then take turns at the commit, so that only one of them does it.
  std::mutex committing;
};

/// The callbacks of `queue_write`, which run on the loop.
struct WriteReports {
  std::function<void(const Status&)> on_written;
  /// Is called after `on_written`, if the write succeeded. If this stager committed the step, it
  /// has pruned the old ones by then.
  std::function<void(const CommitStatus&)> on_commit_tried;
};

/// Starts the save's write, and then tries its commit.
void queue_write(StagerContext& context, StagedSave& save, std::shared_ptr<AttemptFlags> flags,
                 WriteReports reports);

/// Tries the commit again, for a save whose part has been written. Unless `may_commit` is set, it
/// only finds out where the save stands.
void queue_commit(StagerContext& context, const StagedSave& save, bool may_commit,
                  std::shared_ptr<AttemptFlags> flags,
                  std::function<void(const CommitStatus&)> report);

/// Renews or removes the claim's lease four times in each term, for as long as anything else refers
/// to the claim.
void keep_lease(StagerContext& context, const std::shared_ptr<Claim>& claim);

/// Tells the claim that its rank has gone, and updates its lease without waiting for the timer.
void release_claim(StagerContext& context, const std::shared_ptr<Claim>& claim);

}  // namespace stoker::checkpoint
