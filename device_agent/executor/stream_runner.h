#pragma once

#include <cstdint>

#include "device_agent/executor/resource_table.h"
#include "services/client/device/launch_queue.h"

namespace stoker::agent {

/// Runs one ring's commands on the calling thread, for the life of the process.
class StreamRunner {
 public:
  StreamRunner(LaunchQueue& queue, uint32_t index, ResourceTable& table);

  [[noreturn]] void run();

 private:
  void launch(const QueuedCommand& command);
  void load(const QueuedCommand& command);
  void record(const QueuedCommand& command);
  void wait(const QueuedCommand& command);
  void start_when_allowed();
  /// Publishes how far the device has got.
  void poll();
  void drain();
  template <class Condition>
  void idle_until(Doorbell& bell, Condition ready);

  LaunchQueue& queue_;
  Ring& ring_;
  const uint32_t index_;
  ResourceTable& table_;
  StokerStream* stream_ = nullptr;
  /// Commands taken from the ring. The last `unfinished_` are launches that the device still has.
  uint64_t taken_;
  uint32_t unfinished_ = 0;
};

}  // namespace stoker::agent
