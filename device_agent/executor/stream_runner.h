#pragma once

#include <cstdint>

#include "device_agent/executor/model_table.h"
#include "device_agent/executor/resource_table.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {

/// The executor's end of one stream. It takes commands from the stream's ring in order, hands them
/// to the back end, and publishes in the ring how many have started and completed. Any failure ends
/// the process. Everything that it is given must last as long as the process.
class StreamRunner {
 public:
  StreamRunner(LaunchQueue& queue, uint32_t index, ResourceTable& table, ModelTable& models);

  /// Runs commands on the calling thread, and never returns.
  [[noreturn]] void run();

 private:
  using Words = std::array<uint64_t, kMaxParameters>;
  /// For each argument, the segment whose redzones must be checked, or null if there is none.
  using Guarded = std::array<const ResourceTable::Segment*, kMaxParameters>;

  /// Launches the command, or the whole graph that it begins, and returns how many commands that
  /// took from the ring.
  uint32_t launch(const QueuedCommand& command);
  void launch_one(const QueuedCommand& command);
  /// Launches the next `count` commands as one graph. If they must go one by one instead, it
  /// launches nothing and returns false.
  bool launch_graph(uint64_t key, uint32_t count);
  StokerKernel* kernel_of(const QueuedCommand& command);
  const ResourceTable::Segment& segment_of(const QueuedArgument& argument);
  /// Turns the command's segments and offsets into device addresses. It fills the three arrays, and
  /// the result points into `arguments` and `extents`.
  StokerLaunch resolve(const QueuedCommand& command, Words& arguments, Words& extents,
                       Guarded& guarded);
  void load(const QueuedCommand& command);
  void step_model(const QueuedCommand& command);
  /// Waits for the next command, and releases the models' heap memory if none comes for a while.
  void release_heap_when_idle();
  /// Waits for up to `limit` until the ring holds `count` new commands, and returns whether it
  /// does.
  bool await_commands(uint32_t count, Duration limit);
  void record(const QueuedCommand& command);
  void wait(const QueuedCommand& command);
  /// Waits while the client is paused, and then marks the next `count` commands as started. That
  /// starts their timeout, so call it only once everything they need has been loaded.
  void start_when_allowed(uint32_t count);
  /// Asks the back end how far the device has got, and publishes that in the ring.
  void poll();
  /// Waits until the device has finished everything that this stream gave it.
  void drain();
  /// Waits until `ready()`, first spinning and then sleeping on `bell`. It keeps polling the device
  /// meanwhile.
  template <class Condition>
  void idle_until(Doorbell& bell, Condition ready);

  LaunchQueue& queue_;
  CommandRing& ring_;
  const uint32_t index_;
  ResourceTable& table_;
  ModelTable& models_;
  ModelTable::Pending outputs_;
  bool holds_heap_ = false;
  StokerStream* stream_ = nullptr;
  /// How many commands have been taken from the ring since the queue was created.
  uint64_t taken_;
  /// How many of those the device had not finished at the last `poll`.
  uint32_t unfinished_ = 0;
};

}  // namespace stoker::agent
