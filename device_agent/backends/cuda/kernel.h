#pragma once

#include <array>
#include <memory>
#include <vector>

#include "services/contracts/device/cuda_driver.h"
#include "services/contracts/device/launch_queue.h"
#include "stoker/backend.h"

namespace stoker::cuda {

/// One `__global__` function, together with the module that holds it. Its context must be current
/// for every call, including the destructor. It does not change after loading, so streams may share
/// it.
class Kernel {
 public:
  /// The address of each argument of a launch, which is the form that the driver takes them in.
  using Pointers = std::array<void*, agent::kMaxParameters>;

  /// Loads a cubin, a fatbin or PTX. The driver may first wait for every running kernel.
  /// `InvalidArgument` if the binary is unusable, or its parameters are not those of `source`.
  static Result<std::unique_ptr<Kernel>> load(DeviceId device, const StokerKernelSource& source);

  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel();

  /// The number of words in a launch, in which a struct may take several.
  uint32_t parameter_count() const { return parameter_count_; }
  /// These may be lower than the device's limits, because of the kernel's registers,
  /// `__launch_bounds__` or static shared memory.
  const StokerKernelLimits& limits() const { return limits_; }
  /// Describes a launch to the driver. The result points into `pointers`, which is filled with
  /// addresses inside `launch`, so both must outlive it.
  KernelNode bind(const StokerLaunch& launch, Pointers& pointers) const;

 private:
  Status load_module(const std::string& image);
  Status check_parameters() const;
  Status learn_limits(DeviceId device);

  ModuleHandle module_ = nullptr;
  FunctionHandle function_ = nullptr;
  uint32_t parameter_count_ = 0;
  /// For each of the function's own parameters, where it starts among those words, and its size.
  std::vector<uint32_t> first_words_;
  std::vector<std::size_t> sizes_;
  StokerKernelLimits limits_{};
};

}  // namespace stoker::cuda
