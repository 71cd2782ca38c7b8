#pragma once

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Identifies the `stoker-glsl` at `program`. The digest covers it and the libraries that it loads.
Result<Installation> identify_glsl(Launcher& launcher, const Memo& memo, const Path& program);

/// Identifies the `stoker-glsl` in the directory `programs`, or else the one on the requester's
/// PATH.
Result<Installation> find_glsl(const Requester& requester, const Path& programs);

}  // namespace stoker::compile
