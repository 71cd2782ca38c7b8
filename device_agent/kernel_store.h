#pragma once

#include <map>
#include <memory>
#include <string>

#include "device_agent/executor/control.h"
#include "device_agent/handle.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// One client's kernel binaries, kept so that each new executor can load them. The supervisor
/// never looks inside one. Not thread-safe.
class KernelStore {
 public:
  static constexpr std::size_t kMaxKernels = 4096;
  static constexpr Bytes kMaxSize = gibibytes(1);

  struct Kernel {
    std::string name;
    /// Hands it to an executor. Its `id` is the handle.
    Order order;
    std::shared_ptr<const Fd> binary;
  };

  Result<const Kernel*> add(schema::AgentAddKernel::Request::Reader request);
  Status remove(uint64_t handle);
  const std::map<uint64_t, Kernel>& all() const { return kernels_; }

 private:
  HandleSource handles_;
  std::map<uint64_t, Kernel> kernels_;
  Bytes size_;
};

}  // namespace stoker::agent
