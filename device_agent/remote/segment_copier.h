#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "common/thread_pool.h"
#include "device_agent/supervisor/managed_device.h"
#include "services/contracts/device/memory_port.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// Copies between messages and device memory, for clients on other hosts. It is called on the
/// loop's thread, and copies on its own. On success a call is answered later.
class SegmentCopier {
 public:
  struct Segment {
    const ManagedDevice& device;
    const Memory& memory;
    bool read_only = false;
  };

  Status write(const Segment& segment, const rpc::Call<schema::AgentWrite>& call);
  Status read(const Segment& segment, const rpc::Call<schema::AgentRead>& call);

 private:
  /// `copy` is given a port and the request's range as mapped through it, and returns the outcome.
  template <class Method, class Copy>
  Status start(const Segment& segment, const rpc::Call<Method>& call, Copy copy);

  /// By the device's UUID. For the worker only.
  std::map<std::string, std::unique_ptr<MemoryPort>> ports_;
  ThreadPool worker_{1};
};

}  // namespace stoker::agent
