#include "services/client/device/cuda_image.h"

#include <limits>

#include "services/client/compile/builder.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/compile/nvrtc_installation.h"

namespace stoker::agent {
namespace {

/// The target to fall back to. Every NVRTC since 11.8 supports it.
constexpr int kFallbackCapability = 90;

bool is_bundle(std::string_view binary) { return binary.starts_with("stoker bundle "); }

Result<bool> installed_nvrtc_supports(const Stack& stack, int capability) {
  const compile::Builder builder(stack);
  const compile::Requester requester = builder.requester();
  STOKER_ASSIGN(const auto nvrtc, compile::find_nvrtc(requester, builder.programs()));
  return compile::nvrtc_supports(requester.launcher, nvrtc, capability);
}

}  // namespace

Result<Artifact> build_or_fall_back(const Stack& stack, BuildRequest request) {
  const Compiler compiler(stack);
  Result<Artifact> built = compiler.build(request);
  const auto target = compile::CudaTarget::parse(request.target);
  if (built || built.error().code != Code::kCompileError || !target ||
      target->capability <= kFallbackCapability) {
    return built;
  }
  // NVRTC is asked only after a failure, so that a hit in the cache starts no process.
  if (const auto supported = installed_nvrtc_supports(stack, target->capability);
      !supported || *supported) {
    return built;
  }
  request.target = fmt::format("sm_{0},compute_{0}", kFallbackCapability);
  return compiler.build(request);
}

Result<std::string> described_image(std::string_view binary) {
  return is_bundle(binary)
             ? select_image(binary, kFallbackCapability, std::numeric_limits<int>::max())
             : std::string(binary);
}

Result<std::string> image_for(const DeviceInfo& device, std::string_view binary) {
  if (!is_bundle(binary)) {
    return std::string(binary);
  }
  const auto target = compile::CudaTarget::parse(device.target);
  if (!target) {
    return fail(Code::kInvalidArgument, "the binary is for NVIDIA GPUs, and not for {}",
                device.name);
  }
  return select_image(binary, target->capability, static_cast<int>(device.driver_version));
}

}  // namespace stoker::agent
