#include "services/client/device/cuda_image.h"

#include <limits>

#include "services/contracts/compile/cuda_bundle.h"

namespace stoker::agent {
namespace {

/// The target to fall back to. Every NVRTC since 11.8 supports it.
constexpr int kFallbackCapability = 90;

bool is_bundle(std::string_view binary) { return binary.starts_with("stoker bundle "); }

}  // namespace

Result<Artifact> build_or_fall_back(const Compiler& compiler, BuildRequest request) {
  Result<Artifact> built = compiler.build(request);
  const auto target = compile::CudaTarget::parse(request.target);
  if (built || !target || target->capability <= kFallbackCapability ||
      built.error().message.find("invalid value for --gpu-architecture") == std::string::npos) {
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
