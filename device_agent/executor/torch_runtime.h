#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "device_agent/executor/model_runner.h"

/// The interface between an executor and the plug-in that links libtorch, which is the only part of
/// Stoker that does. Both come from the same release, so this is plain C++ with no stable ABI.
/// Every failure is thrown as a `std::exception`.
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

struct Runtime {
  /// The version of the PyTorch whose headers the plug-in was built with.
  uint32_t major;
  uint32_t minor;
  /// Loads AOTInductor's library at the path `library`. Up to `frames` calls can then run at once.
  std::unique_ptr<ModelRunner> (*load)(const std::string& library, dlpack::Device device,
                                       std::span<const Weight> weights, uint32_t frames);
};

}  // namespace stoker::agent::libtorch

/// The plug-in's only export.
extern "C" [[gnu::visibility("default")]] const stoker::agent::libtorch::Runtime* stoker_torch();
