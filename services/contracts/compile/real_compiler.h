#pragma once

#include <span>
#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// The command in STOKER_CXX, or g++, with its program found on PATH.
Result<std::vector<std::string>> real_compiler(const Requester& requester);

/// The GCC that `real_compiler` would run with these arguments, seen through any wrapper that hands
/// them on unchanged. A wrapper is asked every time, since no file tells what it will do.
/// `Unsupported` for another compiler or a wrapper that changes the command.
Result<Installation> find_gcc(const Requester& requester, std::span<const std::string> arguments);

/// Identifies the real compiler, GCC or not.
Result<Digest> toolchain_digest(const Requester& requester);

}  // namespace stoker::compile
