#pragma once

#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Identifies the GCC whose driver is `program`, with the assembler and linker that it finds on
/// `search_path`. The digest covers those programs, the libraries that they load, and the start
/// files and libraries that every link uses. `Unsupported` if one of the programs is a script.
Result<Installation> identify_gcc(Launcher& launcher, const Memo& memo, const std::string& program,
                                  const std::string& search_path);

/// Replaces "native" in -march, -mtune and -mcpu with the flags that it stands for on this host's
/// processor. Otherwise hosts with different processors would share a cache key.
Result<std::vector<std::string>> resolve_native(const Requester& requester, const Installation& gcc,
                                                const std::vector<std::string>& machine_flags);

/// Returns the directories in which the linker looks for libraries after those of -L, in order.
Result<std::vector<std::string>> library_search_path(const Requester& requester,
                                                     const Installation& gcc);

}  // namespace stoker::compile
