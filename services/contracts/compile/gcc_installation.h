#pragma once

#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// The GCC whose driver is `program`, with the assembler and linker that it finds on
/// `search_path`. Its digest covers those programs, the libraries that they load, and what every
/// link takes in unasked.
Result<Installation> identify_gcc(Launcher& launcher, const Memo& memo, const std::string& program,
                                  const std::string& search_path);

/// The flags that -march, -mtune and -mcpu stand for on this host's processor.
Result<std::vector<std::string>> resolve_native(const Requester& requester, const Installation& gcc,
                                                const std::vector<std::string>& machine_flags);

/// Where the driver has the linker look for libraries, in order, after any -L.
Result<std::vector<std::string>> library_search_path(const Requester& requester,
                                                     const Installation& gcc);

}  // namespace stoker::compile
