#pragma once

#include <string>
#include <string_view>

#include "stoker/compiler.h"
#include "stoker/device.h"

/// Chooses the binary that a GPU is given. A CUDA build yields either one cubin, or a bundle of
/// cubins and PTX for several GPUs. These functions return any binary that is not a bundle
/// unchanged.
namespace stoker::agent {

/// Builds the device code of the request's source for exactly the GPU that its target names, which
/// for "sm_90" is "sm_90a". If that GPU is too new for the installed NVRTC, it builds a bundle with
/// PTX instead, which the driver can compile.
Result<Artifact> build_for_gpu(const Stack& stack, BuildRequest request);
/// Returns the ELF file from which to read the signature, out of a binary that `build_for_gpu`
/// built.
Result<std::string> described_image(std::string_view binary);
/// Returns the bundle's best cubin for the device or, if none suits it, its PTX.
Result<std::string> image_for(const DeviceInfo& device, std::string_view binary);

}  // namespace stoker::agent
