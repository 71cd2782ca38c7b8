#pragma once

#include <memory>

#include "python/native/binding.h"
#include "stoker/dlpack.h"

namespace stoker::python {

/// A tensor taken from a DLPack capsule. Destroying it calls the producer's deleter, so it needs
/// the GIL.
struct BorrowedTensor {
  std::shared_ptr<const dlpack::Tensor> tensor;
  std::uint64_t flags = 0;
};

/// Takes the tensor out of a capsule, and marks the capsule as used. It raises `InvalidArgument` if
/// this is not a DLPack capsule, or has been used already.
BorrowedTensor consume_capsule(nb::handle capsule);

/// Returns the device of the capsule's tensor without consuming it, or the CPU if `consume_capsule`
/// would refuse it.
dlpack::Device device_in_capsule(nb::handle capsule);

/// Wraps `tensor` in a capsule, which owns it. If nobody consumes the capsule, its destructor calls
/// the deleter.
nb::object make_capsule(dlpack::ManagedTensorVersioned* tensor, bool versioned);

}  // namespace stoker::python
