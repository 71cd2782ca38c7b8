#pragma once

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// Identifies the NVRTC `library`, as run by `runner`, which is a `stoker-nvrtc`. The digest covers
/// NVIDIA's libraries, and the standard headers that `runner` supplies.
Result<Installation> identify_nvrtc(Launcher& launcher, const Memo& memo, const Path& runner,
                                    const Path& library);

/// Returns the library that STOKER_NVRTC names, or else a CUDA toolkit's, or else that of NVIDIA's
/// wheel. `programs` is the directory of Stoker's programs, near which the wheel may be installed.
/// `NotFound` if there is none.
Result<Path> find_nvrtc_library(const Requester& requester, const Path& programs);
/// Identifies that library, with the `stoker-nvrtc` in `programs` or on the requester's PATH.
Result<Installation> find_nvrtc(const Requester& requester, const Path& programs);

/// Asks the library whether it can compile for a compute capability, such as 90 for 9.0.
Result<bool> nvrtc_supports(Launcher& launcher, const Installation& nvrtc, int capability);

}  // namespace stoker::compile
