#pragma once

#include <string>

#include "common/files/file_system.h"
#include "common/result.h"
#include "services/contracts/compile/debug_folders.h"

namespace stoker::compile {

/// An object, an archive or a shared library that a link reads.
struct LinkedFile {
  Path path;
  /// The number from which an object's placeholders are restored, or 0 to leave it as it is.
  std::size_t first_folder = 0;
};

/// Returns as much of an input file as a linker reads when it makes a shared object. For an object
/// or an archive, that is the whole file. For a shared library it is a stub with the same symbols
/// and no code, because PyTorch's libraries are hundreds of megabytes. `Unsupported` for files that
/// refer to other files, such as linker scripts. The exception is GCC's own libgcc_s.so, of
/// which every conda environment has a copy: the files that it names are part of every link.
///
/// `folders` gets the paths that were taken out of an object's debug information.
Result<std::string> linker_view(const LinkedFile& linked, DebugFolders& folders);

}  // namespace stoker::compile
