#pragma once

#include <string>
#include <string_view>

#include "stoker/compiler.h"
#include "stoker/device.h"

/// Which binary a GPU gets. A binary that is not a bundle is passed through.
namespace stoker::agent {

/// A cubin for the request's target or, for a GPU that is newer than NVRTC, a bundle with PTX.
Result<Artifact> build_or_fall_back(const Compiler& compiler, BuildRequest request);
/// From what that returned, an ELF file with the kernel's signature.
Result<std::string> described_image(std::string_view binary);
/// A bundle's best cubin for the device, or else its PTX.
Result<std::string> image_for(const DeviceInfo& device, std::string_view binary);

}  // namespace stoker::agent
