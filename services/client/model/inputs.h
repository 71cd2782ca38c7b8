#pragma once

#include <limits>
#include <span>

#include "common/result.h"
#include "services/client/model/polynomial.h"
#include "stoker/dlpack.h"

namespace stoker::model {

/// What a model requires of one dimension of an input.
struct Dimension {
  /// The size and the stride, in terms of the model's dynamic sizes. Each is absent if the archive
  /// does not say.
  std::optional<Polynomial> size;
  std::optional<Polynomial> stride;
  /// The range of sizes that is allowed, inclusive.
  int64_t least = 0;
  int64_t most = std::numeric_limits<int64_t>::max();

  /// Formats it for a message, as in "36" or "s0 (1 to 16)".
  std::string describe() const;
};

/// One of the tensors that a model takes.
struct Input {
  std::string name;
  dlpack::DataType dtype{};
  std::vector<Dimension> dimensions;
  /// It is false for an input that the model takes in host memory although it runs on a GPU.
  bool on_device = true;
  /// Whether the model writes to it. It is absent if the archive does not say.
  std::optional<bool> is_written{};

  /// Formats it for a message, as in "float32[s0 (1 to 16), 36]".
  std::string describe() const;
};

/// A tensor's strides, in elements.
using Strides = std::vector<int64_t>;

/// Checks the number, types, shapes and strides of a call's inputs, and returns `InvalidArgument`
/// for a mismatch. Each view must be one that `StridedView::of` accepts.
///
/// Returns the strides to give the model. They differ from the view's own only where a stride has
/// no effect, as in a dimension of size 1.
Result<std::vector<Strides>> check_inputs(std::span<const Input> inputs,
                                          std::span<const dlpack::Tensor> given);

/// Returns the strides of a dense row-major tensor.
Strides dense_strides(std::span<const int64_t> shape);

}  // namespace stoker::model
