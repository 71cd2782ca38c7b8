#pragma once

#include <array>
#include <cstdint>

#include "stoker/dlpack.h"

/// What a client tells its executor about a model, as plain structs of `kQueueVersion`. A model is
/// a folder of the files named here. The one argument of its commands is a frame: a `FrameHeader`
/// and then a `PlacedTensor` for each input or output.
namespace stoker::agent {

inline constexpr uint32_t kMaxModelDimensions = 16;
/// How many calls of one client's models run at once. Each takes a stream meanwhile.
inline constexpr uint32_t kModelFrames = 8;

/// AOTInductor's library. The runner looks beside it for the operators that fall back to ATen.
inline constexpr const char* kModelLibrary = "model.so";
inline constexpr const char* kModelOperators = "model.json";
/// A `ManifestHeader`, and then a `PlacedWeight` for each weight that the library does not hold.
inline constexpr const char* kModelManifest = "manifest";

enum class ModelStep : uint8_t {
  kLoad,     ///< Does nothing if this executor has loaded the model.
  kRun,      ///< Takes the inputs from the frame, and leaves the outputs' types and shapes there.
  kCollect,  ///< Copies the outputs of the stream's last run to where the frame says.
};

struct PlacedTensor {
  uint64_t segment = 0;
  uint64_t offset = 0;
  dlpack::DataType dtype{};
  uint32_t ndim = 0;
  std::array<int64_t, kMaxModelDimensions> shape{};
  std::array<int64_t, kMaxModelDimensions> strides{};
};

struct FrameHeader {
  uint32_t count = 0;
  /// A `Code`, if `error` is not empty. The executor goes on after one.
  uint32_t code = 0;
  std::array<char, 2040> error{};
};

struct ManifestHeader {
  /// Of the PyTorch that built the model. Empty if the package does not say.
  std::array<char, 64> torch_version{};
};

struct PlacedWeight {
  PlacedTensor tensor;
  /// The model wants it in the host's memory, whatever the device.
  uint32_t on_host = 0;
  /// The model may write to it, so each client needs its own.
  uint32_t is_state = 0;
  std::array<char, 512> name{};
};

}  // namespace stoker::agent
