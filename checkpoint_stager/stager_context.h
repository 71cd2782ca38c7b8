#pragma once

#include "checkpoint_stager/change_signal.h"
#include "checkpoint_stager/stager_metrics.h"
#include "checkpoint_stager/work_queues.h"
#include "common/clock.h"
#include "common/event_loop.h"
#include "common/thread_pool.h"

namespace stoker::checkpoint {

class DescriptorStore;

/// What the stager's parts share. All state lives on the loop's thread; other threads do only
/// blocking work, and post their results back.
struct StagerContext {
  EventLoop& loop;
  FileSystem& files;
  const Clock& clock;
  StagerMetrics metrics;
  DescriptorStore& descriptor_store;
  /// The present value of the setting `lease_time`. It also sets how often storage that has failed
  /// is probed.
  const Duration& lease_time;
  /// The present value of the setting `share_unchanged`.
  const bool& shares_unchanged;
  /// Fires when a slot has been made, freed or scanned, or the save in one has changed its state.
  ChangeSignal slots_changed{loop};
  /// The threads that make and free slots.
  ThreadPool allocators;
  /// The threads that frame and checksum sealed slots, and scan them for NaNs.
  ThreadPool scanners;
  /// The queues in which all work on storage is done.
  WorkQueues queues{};
};

}  // namespace stoker::checkpoint
