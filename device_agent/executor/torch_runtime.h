#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "stoker/dlpack.h"

/// What an executor asks of the one plug-in that links libtorch. Both come from one release. Every
/// failure is a `std::exception`, and every call has finished on the device when it returns.
namespace stoker::agent::libtorch {

struct Weight {
  std::string name;
  /// Read-only, and valid for as long as the model.
  dlpack::Tensor view;
  bool on_host = false;
  bool is_state = false;
};

/// The results of one run. They may lie in the memory of its inputs.
class Outputs {
 public:
  virtual ~Outputs() = default;
  /// One for each output, with no data. None has the type `kOpaqueHandle`, and no elements.
  virtual std::vector<dlpack::Tensor> describe() const = 0;
  /// `places` are as `describe` gave them, but dense and with data.
  virtual void copy_to(std::span<const dlpack::Tensor> places) const = 0;
};

/// Thread-safe.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual std::unique_ptr<Outputs> run(std::span<const dlpack::Tensor> inputs) = 0;
};

struct Runtime {
  /// Of the PyTorch whose headers the plug-in was built with.
  uint32_t major;
  uint32_t minor;
  /// `frames` calls can run at once.
  std::unique_ptr<Runner> (*load)(const std::string& library, dlpack::Device device,
                                  std::span<const Weight> weights, uint32_t frames);
};

}  // namespace stoker::agent::libtorch

extern "C" [[gnu::visibility("default")]] const stoker::agent::libtorch::Runtime* stoker_torch();
