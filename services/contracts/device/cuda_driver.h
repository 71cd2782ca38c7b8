#pragma once

#include <string>

#include "common/result.h"
#include "services/contracts/device/cuda_api.h"

namespace stoker::cuda {

/// Converts a driver's result to an error that names `function` and gives the driver's text. The
/// code is `KernelFault` for the errors that ruin a context, after which only a new process can use
/// the GPU.
Status check(Outcome outcome, const char* function);

template <class Signature>
struct Function;

/// One of the driver's functions. Calling it returns a `Status`, and `unchecked` returns the
/// driver's own result.
template <class... Parameters>
struct Function<Outcome(Parameters...)> {
  Status operator()(Parameters... arguments) const { return check(unchecked(arguments...), name); }

  const char* name;
  Outcome (*unchecked)(Parameters...) = nullptr;
};

/// The driver's functions, under their own names.
struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration.
#define STOKER_MEMBER(symbol, ...) Function<Outcome(__VA_ARGS__)> symbol{#symbol};
  STOKER_CUDA_FUNCTIONS(STOKER_MEMBER)
#undef STOKER_MEMBER

  /// The newest CUDA release that the driver supports, such as 13000 for 13.0.
  int version = 0;
};

/// Loads and initialises libcuda, unless that has been done, and leaves it loaded. The
/// `Unavailable` error says why it cannot be used. Thread-safe.
Status load_driver();
/// Call this only after `load_driver` has succeeded.
const Driver& driver();

/// Formats a version number, such as 13000 as "13.0".
std::string version_name(int version);

}  // namespace stoker::cuda
