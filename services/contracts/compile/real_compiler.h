#pragma once

#include <span>
#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Returns the command of the compiler that `stoker-c++` stands in for: STOKER_CXX, or else g++.
/// Its first word is made a full path. `NotFound` if there is no such program.
Result<std::vector<std::string>> real_compiler(const Requester& requester);

/// Identifies the GCC that `real_compiler` would run with these arguments. It sees through a
/// wrapper, such as ccache, that passes them on unchanged. A wrapper is tried each time, since no
/// file shows what it will do. `Unsupported` for another compiler, or for a wrapper that changes
/// the command.
Result<Installation> find_gcc(const Requester& requester, std::span<const std::string> arguments);

/// Returns a digest that identifies the real compiler, whether or not it is GCC.
Result<Digest> toolchain_digest(const Requester& requester);

}  // namespace stoker::compile
