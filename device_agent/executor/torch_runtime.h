#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "stoker/dlpack.h"

/// The interface between an executor and the plug-in that links libtorch, which is the only part of
/// Stoker that does. Both come from the same release, so this is plain C++ with no stable ABI.
/// Every failure is thrown as a `std::exception`, and a call's work on the device has finished when
/// the call returns.
namespace stoker::agent::libtorch {

struct Weight {
  std::string name;
  /// The weight in the device's memory, which is read-only and outlives the model.
  dlpack::Tensor view;
  /// The model wants this weight in host memory, even if it runs on a GPU.
  bool on_host = false;
  /// The model may write to this weight, so the runner needs a private copy.
  bool is_state = false;
};

/// The results of one run. They may alias its inputs, so those must stay valid until `copy_to`.
class Outputs {
 public:
  virtual ~Outputs() = default;
  /// Returns each output's type and shape, without data. An output that is None has the type
  /// `kOpaqueHandle` and no elements.
  virtual std::vector<dlpack::Tensor> describe() const = 0;
  /// Copies each output to its place, a dense tensor of the type and shape that `describe` gave.
  virtual void copy_to(std::span<const dlpack::Tensor> places) const = 0;
};

/// A loaded model. Thread-safe.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual std::unique_ptr<Outputs> run(std::span<const dlpack::Tensor> inputs) = 0;
};

struct Runtime {
  /// The version of the PyTorch whose headers the plug-in was built with.
  uint32_t major;
  uint32_t minor;
  /// Loads AOTInductor's library at the path `library`. Up to `frames` calls can then run at once.
  std::unique_ptr<Runner> (*load)(const std::string& library, dlpack::Device device,
                                  std::span<const Weight> weights, uint32_t frames);
};

}  // namespace stoker::agent::libtorch

/// The plug-in's only export.
extern "C" [[gnu::visibility("default")]] const stoker::agent::libtorch::Runtime* stoker_torch();
