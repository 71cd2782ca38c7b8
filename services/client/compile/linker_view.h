#pragma once

#include <string>

#include "common/files/file_system.h"
#include "common/result.h"

namespace stoker::compile {

/// Returns as much of an input file as a linker reads when it makes a shared object. For an object
/// or an archive, that is the whole file. For a shared library it is a stub with the same symbols
/// and no code, because PyTorch's libraries are hundreds of megabytes. `Unsupported` for files that
/// refer to other files, such as linker scripts. The exception is GCC's own libgcc_s.so, of
/// which every conda environment has a copy: the files that it names are part of every link.
Result<std::string> linker_view(const Path& path);

}  // namespace stoker::compile
