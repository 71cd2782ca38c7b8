#pragma once

#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "stoker/dlpack.h"

/// What an executor needs of a loaded model, whichever plug-in runs it. Every failure is thrown as
/// a `std::exception`, and a call's work on the device has finished when the call returns.
namespace stoker::agent {

/// The results of one run. They may alias its inputs, so those must stay valid until `copy_to`.
class ModelOutputs {
 public:
  virtual ~ModelOutputs() = default;
  /// Returns each output's type and shape. An output that is None has the type `kOpaqueHandle` and
  /// no elements.
  virtual std::vector<dlpack::Tensor> describe() const = 0;
  /// Copies each output to its place, a dense tensor of the type and shape that `describe` gave.
  virtual void copy_to(std::span<const dlpack::Tensor> places) const = 0;
};

/// A loaded model. Thread-safe.
class ModelRunner {
 public:
  virtual ~ModelRunner() = default;
  virtual std::unique_ptr<ModelOutputs> run(std::span<const dlpack::Tensor> inputs) = 0;
};

/// Returns the size of a dense tensor with the view's type and shape.
inline std::size_t dense_bytes(const dlpack::Tensor& view) {
  return std::accumulate(view.shape, view.shape + view.ndim, view.dtype.element_bits() / 8,
                         std::multiplies<>());
}

}  // namespace stoker::agent
