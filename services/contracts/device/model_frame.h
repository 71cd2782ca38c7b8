#pragma once

#include <array>
#include <cstdint>

#include "stoker/dlpack.h"

/// What a client tells its executor about a model. These structs are shared as raw bytes, so
/// changing one needs a new `kQueueVersion`.
///
/// The agent keeps a model as a folder of the files named here. Each command on a model has one
/// argument, its *frame*: a buffer that holds a `FrameHeader` followed by a `PlacedTensor` for each
/// input or output. The client fills the frame, and the executor overwrites it with the answer.
namespace stoker::agent {

inline constexpr uint32_t kMaxModelDimensions = 16;
/// How many calls of one client's models can run at once. Each uses a stream while it runs.
inline constexpr uint32_t kModelFrames = 8;

/// AOTInductor's compiled library.
inline constexpr const char* kModelLibrary = "model.so";
/// The list of operators that fall back to ATen. libtorch looks for it beside the library, under
/// the same stem.
inline constexpr const char* kModelOperators = "model.json";
/// A `WeightListHeader`, followed by a `PlacedWeight` for each weight that is not in the library.
inline constexpr const char* kModelWeightList = "manifest";
/// An ONNX model has none of those, but this file, and its external weights under their own names.
inline constexpr const char* kOnnxModel = "stoker-model.onnx";

/// What runs a model. A command carries it in `position`.
enum class ModelEngine : uint8_t { kTorch, kOnnxOnCpu, kOnnxOnCuda };

/// A call takes two steps, because the client cannot allocate the outputs until `kRun` has told it
/// their shapes.
enum class ModelStep : uint8_t {
  /// Loads the model, unless this executor has done so already.
  kLoad,
  /// Runs the model on the frame's tensors, and replaces them with the outputs' types and shapes.
  kRun,
  /// Copies the outputs of the stream's last run into the frame's tensors.
  kCollect,
};

/// A tensor in the client's device memory. The offset is in bytes, and the strides are in elements.
struct PlacedTensor {
  uint64_t segment = 0;
  uint64_t offset = 0;
  dlpack::DataType dtype{};
  uint32_t ndim = 0;
  std::array<int64_t, kMaxModelDimensions> shape{};
  std::array<int64_t, kMaxModelDimensions> strides{};
};

struct FrameHeader {
  /// How many tensors follow.
  uint32_t count = 0;
  /// If the step failed, `error` holds the message and this is its `Code`. Such a failure does not
  /// end the executor.
  uint32_t code = 0;
  std::array<char, 2040> error{};
};

struct WeightListHeader {
  /// The version of PyTorch that built the model. It is empty if the package does not say.
  std::array<char, 64> torch_version{};
};

struct PlacedWeight {
  PlacedTensor tensor;
  /// It is 1 if the model wants the weight in host memory, whatever the device.
  uint32_t on_host = 0;
  /// It is 1 if the model may write to the weight, so that it needs a private copy.
  uint32_t is_state = 0;
  std::array<char, 512> name{};
};

}  // namespace stoker::agent
