#pragma once

#include <string>
#include <vector>

#include "common/bytes.h"
#include "services/client/model/condition.h"
#include "services/client/model/inputs.h"

namespace stoker::model {

/// One tensor of a package's weights. AOTInductor calls parameters and buffers alike constants.
struct Constant {
  std::string name;
  dlpack::DataType dtype{};
  std::vector<int64_t> shape;
  Strides strides;
  /// The first element's offset from the start of the constant's bytes, in elements.
  int64_t offset = 0;
  /// The bytes that it takes in the package's blob, where the constants lie one after another.
  Bytes size;
  /// Whether the model wants it in host memory, whatever the device.
  bool on_host = false;
  /// Whether the model may write to it. That is assumed of every constant but a parameter.
  bool is_state = false;
};

/// What a .pt2 archive or an ONNX file holds, as far as can be told without running any of it.
struct Description {
  /// If it is neither a compiled package nor an ONNX model, it is an exported program.
  bool is_package = false;
  bool is_onnx = false;
  /// The kind of device that it was exported or built for: "cpu" or "cuda".
  std::string device;
  /// The version of PyTorch that made it. It is empty if the archive does not say.
  std::string torch_version;
  std::vector<Input> inputs;
  uint32_t outputs = 0;
  Bytes weights;

  // These three are only for an ONNX model.

  /// The program that wrote it, with its version. It is empty if the file does not say.
  std::string producer;
  /// The version of ONNX's standard operators that it uses, or 0 if it uses none.
  int64_t opset = 0;
  std::vector<std::string> output_names;

  // The rest is only for a package.

  /// The architecture and vector extensions that its code needs, such as "x86_64 AVX2".
  std::string processor;
  /// The GPU that it was built for, such as "sm_90". It is empty for a CPU.
  std::string gpu;
  /// How the inputs and the outputs nest in tuples and dicts, each as a `TreeSpec` in PyTorch's
  /// JSON.
  std::string input_tree;
  std::string output_tree;
  /// A JSON list of the leaves of `input_tree`, with the value that export fixed for each that is
  /// not a tensor. It is empty unless `stoker model build` made the package.
  std::string arguments;
  /// What the code assumes of the sizes besides their ranges. Only `stoker model build` records it.
  std::vector<Condition> conditions;
  /// Whether the weights are compiled into the library, so that clients cannot share them. If not,
  /// `constants` describes them and `blob` holds them.
  bool embeds_weights = false;
  std::vector<Constant> constants;
  /// The names of the archive's members: the compiled library, the list of operators that fall back
  /// to ATen, the weights, and the GPU's kernels. Only the library is always present.
  std::string library;
  std::string operators;
  std::string blob;
  std::vector<std::string> cubins;
};

}  // namespace stoker::model
