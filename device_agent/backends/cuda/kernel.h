#pragma once

#include <array>
#include <memory>

#include "services/contracts/device/cuda_driver.h"
#include "services/contracts/device/launch_queue.h"
#include "stoker/backend.h"

namespace stoker::cuda {

/// One function of a loaded module. Its context must be current for every call, destruction too.
/// Thread-safe.
class Kernel {
 public:
  /// Where each of a launch's arguments is, as the driver wants them.
  using Pointers = std::array<void*, agent::kMaxParameters>;

  /// The binary is a cubin, a fatbin or PTX. The driver may first wait for every running kernel.
  static Result<std::unique_ptr<Kernel>> load(DeviceId device, const StokerKernelSource& source);

  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel();

  uint32_t parameter_count() const { return parameter_count_; }
  /// Its registers, `__launch_bounds__` and static shared memory may lower the device's.
  const StokerKernelLimits& limits() const { return limits_; }
  /// The result points into `pointers`, and they into `launch`.
  KernelNode bind(const StokerLaunch& launch, Pointers& pointers) const;

 private:
  Status load_module(const std::string& image);
  Status check_parameters(const StokerKernelSource& source) const;
  Status learn_limits(DeviceId device);

  ModuleHandle module_ = nullptr;
  FunctionHandle function_ = nullptr;
  uint32_t parameter_count_ = 0;
  StokerKernelLimits limits_{};
};

}  // namespace stoker::cuda
