#pragma once

#include <string>
#include <vector>

#include "common/bytes.h"
#include "services/client/model/condition.h"
#include "services/client/model/inputs.h"

namespace stoker::model {

/// One tensor of a package's weights.
struct Constant {
  std::string name;
  dlpack::DataType dtype{};
  std::vector<int64_t> shape;
  Strides strides;
  /// In elements, from the start of its bytes.
  int64_t offset = 0;
  /// What it takes of the package's blob, in which the constants follow one another.
  Bytes size;
  bool on_host = false;
  /// A module's buffer, which the model may write to.
  bool is_state = false;
};

/// What a .pt2 archive holds, as far as can be told without running any of it.
struct Description {
  /// Otherwise it is an exported program, which has yet to be compiled.
  bool is_package = false;
  /// "cpu" or "cuda".
  std::string device;
  /// Empty if the archive does not say.
  std::string torch_version;
  std::vector<Input> inputs;
  uint32_t outputs = 0;
  Bytes weights;

  // The rest is only for a package.

  /// The machine and vector extensions that its code needs: "x86_64 AVX2".
  std::string processor;
  /// "sm_90". Empty for a CPU.
  std::string gpu;
  /// How inputs and outputs nest, as PyTorch's JSON.
  std::string input_tree;
  std::string output_tree;
  /// A JSON list of the leaves of `input_tree`, with the value of each that is not a tensor. Empty
  /// unless `stoker model build` made the package.
  std::string arguments;
  /// What the code assumes of the inputs' sizes besides their ranges.
  std::vector<Condition> conditions;
  /// False for a package of AOTInductor's own or of Stoker 0.1, whose conditions are unknown.
  bool records_conditions = false;
  /// Whether the library holds the weights itself. If not, `constants` and `blob` do.
  bool embeds_weights = false;
  std::vector<Constant> constants;
  /// Members of the archive. All but the library may be empty.
  std::string library;
  std::string operators;
  std::string blob;
  std::vector<std::string> cubins;
};

}  // namespace stoker::model
