#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "device_agent/executor/control.h"
#include "device_agent/models/stored_model.h"
#include "device_agent/supervisor/handle.h"
#include "services/schema/agent.capnp.h"

namespace stoker::agent {

/// One client's kernel binaries and models, which the supervisor keeps so that a replacement
/// executor can load them again. The supervisor never parses or loads them itself. Not thread-safe.
class KernelStore {
 public:
  /// The limit on kernels and models together.
  static constexpr std::size_t kMaxKernels = 4096;
  /// The limit on the kernels' binaries together.
  static constexpr Bytes kMaxSize = gibibytes(1);

  /// A kernel or a model.
  struct Kernel {
    std::string name;
    /// The message that gives it to an executor. Its `id` is the handle.
    ControlMessage message;
    /// A kernel has a binary, in a sealed memfd, and a model has `model`. The other is null.
    std::shared_ptr<const Fd> binary;
    std::unique_ptr<StoredModel> model{};
    /// Whether the client says that the binary has debug information.
    bool has_lines = false;
  };

  /// Stores a kernel. The result is valid until the kernel is removed. `Overloaded` if the client
  /// has reached a limit.
  Result<const Kernel*> add(schema::AgentAddKernel::Request::Reader request);
  /// Stores an empty model, whose files will be in a new folder under `parent`.
  Result<const Kernel*> add_model(std::string_view name, const Path& parent);
  /// This and the next two return `InvalidArgument` for a handle that names nothing suitable.
  Result<StoredModel*> find_model(uint64_t handle) const;
  Status append_to_model(uint64_t handle, std::string_view file, ByteView bytes);
  Result<Kernel> remove(uint64_t handle);
  /// Returns the contents of the binary whose memfd has that inode, if it has debug information.
  std::optional<std::string> read_binary_with_lines(uint64_t inode) const;
  const std::map<uint64_t, Kernel>& all() const { return kernels_; }

 private:
  HandleSource handles_;
  std::map<uint64_t, Kernel> kernels_;
  Bytes size_;
  Bytes models_size_;
};

}  // namespace stoker::agent
