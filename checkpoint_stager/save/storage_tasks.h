#pragma once

#include <atomic>
#include <functional>

#include "checkpoint_stager/save/staged_save.h"
#include "checkpoint_stager/storage/commit.h"

/// The bridge between the loop and the storage queues. Each function is called on the loop, copies
/// what it needs, does its blocking work in the directory's queue, and reports back on the loop.
namespace stoker::checkpoint {

/// What the tasks of one attempt share with the loop while they wait in their queue.
struct AttemptFlags {
  /// Some rank has a session here.
  std::atomic<bool> is_live = false;
  /// Its object store is away, so tasks fail at once and tie up no slot.
  std::atomic<bool> is_store_away = false;
  /// What earlier attempts left incomplete has been removed.
  std::atomic<bool> has_swept = false;
};

struct WriteReports {
  std::function<void(const Status&)> on_written;
  /// It follows a write that succeeded. Old steps are out of sight by then.
  std::function<void(const CommitStatus&)> on_commit_tried;
};

/// Starts the save's write, and then tries its commit.
void queue_write(StagerContext& context, StagedSave& save, std::shared_ptr<AttemptFlags> flags,
                 WriteReports reports);

/// Tries the commit again, for a save whose part has been written.
void queue_commit(StagerContext& context, const StagedSave& save, bool may_commit,
                  std::shared_ptr<AttemptFlags> flags,
                  std::function<void(const CommitStatus&)> report);

/// Keeps the claim's lease as it should be, for as long as anything else holds the claim.
void keep_lease(StagerContext& context, const std::shared_ptr<Claim>& claim);

/// Tells the claim that its rank has gone, and has the lease follow at once.
void release_claim(StagerContext& context, const std::shared_ptr<Claim>& claim);

}  // namespace stoker::checkpoint
