#pragma once

#include <cstdint>

#include "device_agent/executor/model_table.h"
#include "device_agent/executor/resource_table.h"
#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {

/// Runs one ring's commands on the calling thread, for the life of the process.
class StreamRunner {
 public:
  StreamRunner(LaunchQueue& queue, uint32_t index, ResourceTable& table, ModelTable& models);

  [[noreturn]] void run();

 private:
  using Words = std::array<uint64_t, kMaxParameters>;
  /// By argument. Null for one that debug mode does not watch.
  using Guarded = std::array<const ResourceTable::Segment*, kMaxParameters>;

  /// Returns how many commands it took.
  uint32_t launch(const QueuedCommand& command);
  void launch_one(const QueuedCommand& command);
  /// False, with nothing launched, if the nodes must go one by one.
  bool launch_graph(uint64_t key, uint32_t count);
  StokerKernel* kernel_of(const QueuedCommand& command);
  const ResourceTable::Segment& segment_of(const QueuedArgument& argument);
  /// The result points to `arguments` and `extents`.
  StokerLaunch resolve(const QueuedCommand& command, Words& arguments, Words& extents,
                       Guarded& guarded);
  void load(const QueuedCommand& command);
  void step_model(const QueuedCommand& command);
  /// Returns once there is work, or the models' scratch memory has been given back.
  void rest_after_model();
  void record(const QueuedCommand& command);
  void wait(const QueuedCommand& command);
  /// Starts the clock of the next `count` commands, so all that they need must be here.
  void start_when_allowed(uint32_t count);
  /// Publishes how far the device has got.
  void poll();
  void drain();
  template <class Condition>
  void idle_until(Doorbell& bell, Condition ready);

  LaunchQueue& queue_;
  Ring& ring_;
  const uint32_t index_;
  ResourceTable& table_;
  ModelTable& models_;
  ModelTable::Pending outputs_;
  bool holds_scratch_ = false;
  StokerStream* stream_ = nullptr;
  /// Commands taken from the ring.
  uint64_t taken_;
  /// How many of them the device had yet to finish at the last `poll`.
  uint32_t unfinished_ = 0;
};

}  // namespace stoker::agent
