#pragma once

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// `program` is a stoker-glsl. The digest covers it and the libraries that it loads.
Result<Installation> identify_glsl(Launcher& launcher, const Memo& memo, const Path& program);

/// The one in `programs`, or else on the requester's PATH.
Result<Installation> find_glsl(const Requester& requester, const Path& programs);

}  // namespace stoker::compile
