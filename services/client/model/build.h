#pragma once

#include <string>

#include "common/files/file_system.h"
#include "stoker/stack.h"

namespace stoker::model {

/// The Python module that compiles an exported program, since only PyTorch can. Both
/// `build_package` and `stoker model build` run it, after they have checked the archive.
inline constexpr const char* kBuildModule = "stoker._model.build_command";

/// Compiles the exported program at `program` for `target`, or fetches the result from the cache,
/// and writes the package to `package`. It also leaves the builder's log in that file's folder, so
/// use a temporary one.
///
/// It blocks for as long as the build takes, which may be minutes, and Ctrl-C interrupts it.
/// `CompileError` gives the cause of a failed build, and `Unsupported` means that Stoker's
/// installation was not found.
Status build_package(const Stack& stack, const Path& program, const std::string& target,
                     const Path& package);

}  // namespace stoker::model
