#pragma once

#include <string>

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Returns the nvcc that `program` stands for: itself, or the one that it runs if it is a script
/// of the single line `exec /PATH/nvcc "$@"`, as distributions install.
Result<Path> find_nvcc(const Path& program);

/// Identifies nvcc together with its host compiler, which is GCC. The digest and the files cover
/// the programs of all its passes, its profile, libdevice, the shell and all of `gcc`. The name's
/// one component is that GCC's driver.
Result<Installation> identify_nvcc(Launcher& launcher, const Memo& memo, const std::string& program,
                                   const Installation& gcc);

}  // namespace stoker::compile
