#pragma once

#include <limits>
#include <span>

#include "common/result.h"
#include "services/client/model/polynomial.h"
#include "stoker/dlpack.h"

namespace stoker::model {

struct Dimension {
  /// This and the next are empty where the archive does not say.
  std::optional<Polynomial> size;
  std::optional<Polynomial> stride;
  int64_t least = 0;
  int64_t most = std::numeric_limits<int64_t>::max();

  /// "36", "s0 (1 to 16)".
  std::string describe() const;
};

/// One of the tensors that a model takes.
struct Input {
  std::string name;
  dlpack::DataType dtype{};
  std::vector<Dimension> dimensions;
  /// False for one that the model takes on the CPU, wherever it runs itself.
  bool on_device = true;
  /// Whether the model writes to it. Empty where the archive does not say.
  std::optional<bool> is_written{};

  /// "float32[s0 (1 to 16), 36]".
  std::string describe() const;
};

using Strides = std::vector<int64_t>;

/// Checks the count, types, shapes and strides of views that `StridedView::of` accepts. Returns the
/// strides that the model expects, which differ from those given only where that moves no element.
Result<std::vector<Strides>> check_inputs(std::span<const Input> inputs,
                                          std::span<const dlpack::Tensor> given);

Strides dense_strides(std::span<const int64_t> shape);

}  // namespace stoker::model
