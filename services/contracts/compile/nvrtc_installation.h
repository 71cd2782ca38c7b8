#pragma once

#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// NVRTC as the program `runner` (stoker-nvrtc) runs it. The digest covers NVIDIA's libraries.
Result<Installation> identify_nvrtc(Launcher& launcher, const Memo& memo, const Path& runner,
                                    const Path& library);

/// The library that STOKER_NVRTC names; else a CUDA toolkit's; else that of NVIDIA's wheel.
Result<Path> find_nvrtc_library(const Requester& requester, const Path& programs);
Result<Installation> find_nvrtc(const Requester& requester, const Path& programs);

}  // namespace stoker::compile
