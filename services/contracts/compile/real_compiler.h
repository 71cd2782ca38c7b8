#pragma once

#include <span>
#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Returns the command of the compiler that `stoker-c++` stands in for: STOKER_CXX, or else g++.
/// Its first word is made a full path. `NotFound` if there is no such program.
Result<std::vector<std::string>> real_compiler(const Requester& requester);

/// Returns the full path of a compiler that is given by a path or by a name on PATH.
Result<Path> compiler_named(const Requester& requester, const std::string& name);

/// Identifies the GCC or Clang that `command` would run with these arguments. It sees through a
/// wrapper of GCC, such as ccache, that passes them on unchanged. A wrapper is tried each time,
/// since no file shows what it will do. `Unsupported` for another compiler, or for a wrapper that
/// changes the command.
Result<Installation> find_compiler(const Requester& requester,
                                   const std::vector<std::string>& command,
                                   std::span<const std::string> arguments);

/// Identifies `real_compiler` in the same way.
Result<Installation> find_own_compiler(const Requester& requester);

/// Returns a digest that identifies the real compiler, even one that the pool cannot run.
Result<Digest> toolchain_digest(const Requester& requester);

}  // namespace stoker::compile
