#pragma once

#include <string>
#include <vector>

#include "services/contracts/compile/installation.h"

/// GCC, and Clang, whose driver answers the same questions. A parameter `gcc` may be either.
namespace stoker::compile {

/// GCC includes this implicitly, but not under the -nostdinc with which the pool runs it.
inline constexpr const char* kPredefiningHeader = "stdc-predef.h";

/// Identifies the GCC whose driver is `program`, with the assembler and linker that it finds on
/// `search_path`. The digest covers those programs, the libraries that they load, and the start
/// files and libraries that every link uses. `Unsupported` if one of the programs is a script.
Result<Installation> identify_gcc(Launcher& launcher, const Memo& memo, const std::string& program,
                                  const std::string& search_path);

/// Does the same for Clang. `program` is the name by which it is run, which decides its language
/// and target, and not the file that this links to. `Unsupported` if it has a configuration file.
Result<Installation> identify_clang(Launcher& launcher, const Memo& memo,
                                    const std::string& program, const std::string& search_path);

inline bool is_clang(const Installation& gcc) { return gcc.name.kind == "clang"; }

/// Whether the driver compiles a `.c` file as C++, as g++ does and gcc does not.
Result<bool> takes_c_for_cxx(const Requester& requester, const Installation& gcc);

/// Replaces "native" in -march, -mtune and -mcpu with the flags that it stands for on this host's
/// processor. Otherwise hosts with different processors would share a cache key.
Result<std::vector<std::string>> resolve_native(const Requester& requester, const Installation& gcc,
                                                const std::vector<std::string>& machine_flags);

/// Returns the directories in which the linker looks for libraries after those of -L, in order.
Result<std::vector<std::string>> library_search_path(const Requester& requester,
                                                     const Installation& gcc);

}  // namespace stoker::compile
