#pragma once

#include <string>

#include "common/result.h"
#include "services/contracts/device/cuda_api.h"

namespace stoker::cuda {

/// An error that names the function and gives the driver's words. It is `KernelFault` if the
/// outcome is sticky, so that only a new process can use the device again.
Status check(Outcome outcome, const char* function);

template <class Signature>
struct Function;

template <class... Parameters>
struct Function<Outcome(Parameters...)> {
  Status operator()(Parameters... arguments) const { return check(unchecked(arguments...), name); }

  const char* name;
  Outcome (*unchecked)(Parameters...) = nullptr;
};

struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration.
#define STOKER_MEMBER(symbol, ...) Function<Outcome(__VA_ARGS__)> symbol{#symbol};
  STOKER_CUDA_FUNCTIONS(STOKER_MEMBER)
#undef STOKER_MEMBER

  int version = 0;
};

/// Loads and initialises libcuda, which then stays. `Unavailable` says why it cannot be used.
/// Thread-safe.
Status load_driver();
/// Only once `load_driver` has succeeded.
const Driver& driver();

/// "13.0" for 13000.
std::string version_name(int version);

}  // namespace stoker::cuda
