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

/// Copies between messages and device memory, for clients on other hosts, which cannot map that
/// memory. Call it on the event loop's thread. The copying happens on a thread of its own, so that
/// the loop stays responsive.
class SegmentCopier {
 public:
  /// The memory that a request names. It need stay valid only during the call.
  struct Segment {
    const ManagedDevice& device;
    const Memory& memory;
    bool read_only = false;
  };

  /// On success, this and `read` answer the call later. On failure the caller must.
  Status write(const Segment& segment, const rpc::Call<schema::AgentWrite>& call);
  Status read(const Segment& segment, const rpc::Call<schema::AgentRead>& call);

 private:
  /// Checks the request's range, and then has the worker map it and call `copy(port, range,
  /// reply)`, which returns a `Status`.
  template <class Method, class Copy>
  Status start(const Segment& segment, const rpc::Call<Method>& call, Copy copy);

  /// The ports by device UUID. Only the worker uses them.
  std::map<std::string, std::unique_ptr<MemoryPort>> ports_;
  ThreadPool worker_{1};
};

}  // namespace stoker::agent
