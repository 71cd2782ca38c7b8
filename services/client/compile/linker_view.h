#pragma once

#include <string>

#include "common/files/file_system.h"
#include "common/result.h"

namespace stoker::compile {

/// All that a linker making a shared object reads of this input. For an object or an archive that
/// is the file. For a shared library it is a library with the same symbols and no code, since
/// PyTorch's run to hundreds of megabytes. `Unsupported` for files that name others, such as
/// linker scripts.
Result<std::string> linker_view(const Path& path);

}  // namespace stoker::compile
