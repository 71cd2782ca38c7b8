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
  /// The setting `lease_time`, which also sets the pace at which absent storage is tried again.
  const Duration& lease_time;
  /// A slot has been made, freed or filled, or the save in one has changed its state.
  ChangeSignal slots_changed{loop};
  /// These make and free slots.
  ThreadPool allocators;
  /// These checksum sealed slots and look for NaNs in them.
  ThreadPool scanners;
  WorkQueues queues{};
};

}  // namespace stoker::checkpoint
