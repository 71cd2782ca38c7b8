#pragma once

#include <map>
#include <memory>
#include <string>

#include "device_agent/executor/control.h"
#include "device_agent/models/stored_model.h"
#include "device_agent/supervisor/handle.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// One client's kernel binaries and models, kept so that each new executor can load them. The
/// supervisor never looks inside one. Not thread-safe.
class KernelStore {
 public:
  static constexpr std::size_t kMaxKernels = 4096;
  static constexpr Bytes kMaxSize = gibibytes(1);

  struct Kernel {
    std::string name;
    /// Hands it to an executor. Its `id` is the handle.
    Order order;
    /// It has one of these two.
    std::shared_ptr<const Fd> binary;
    std::unique_ptr<HeldModel> model{};
  };

  Result<const Kernel*> add(schema::AgentAddKernel::Request::Reader request);
  /// An empty one, in a new folder under `parent`.
  Result<const Kernel*> add_model(std::string_view name, const Path& parent);
  Result<HeldModel*> find_model(uint64_t handle) const;
  Status append_to_model(uint64_t handle, std::string_view file, ByteView bytes);
  Result<Kernel> remove(uint64_t handle);
  const std::map<uint64_t, Kernel>& all() const { return kernels_; }

 private:
  HandleSource handles_;
  std::map<uint64_t, Kernel> kernels_;
  Bytes size_;
  Bytes models_size_;
};

}  // namespace stoker::agent
