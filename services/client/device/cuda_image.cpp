#include "services/client/device/cuda_image.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>

#include "common/text.h"
#include "services/client/compile/builder.h"
#include "services/client/device/source_outline.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/compile/nvrtc_installation.h"

namespace stoker::agent {
namespace {

/// The target to fall back to. Every NVRTC since 11.8 supports it.
constexpr int kFallbackCapability = 90;
/// From this capability on, each architecture has a form with the suffix "a", which adds the
/// instructions that later GPUs may lack, such as Hopper's wgmma.
constexpr int kFirstWithOwnFeatures = 90;

bool is_bundle(std::string_view binary) { return binary.starts_with("stoker bundle "); }

Result<bool> installed_nvrtc_supports(const Stack& stack, int capability) {
  const compile::Builder builder(stack);
  const compile::Requester requester = builder.requester();
  STOKER_ASSIGN(const auto nvrtc, compile::find_nvrtc(requester, builder.programs()));
  return compile::nvrtc_supports(requester.launcher, nvrtc, capability);
}

/// Blanks each function and variable of the source that NVRTC refused as host code, and returns
/// whether there was any. Types stay, and constexpr functions become device code, since without a
/// specialization or an overload a kernel might still build, and with other constants.
bool remove_host_code(std::string& text, const Path& path, std::string_view log) {
  std::set<uint32_t> refused;
  for (const Diagnostic& each : parse_diagnostics(log)) {
    if (each.severity == Diagnostic::Severity::kError &&
        Path(each.file).filename() == path.filename() &&
        each.message.find("allowed in JIT mode") != std::string::npos) {
      refused.insert(each.line);
    }
  }
  const std::string original = text;
  uint32_t line = 1;
  std::size_t counted = 0;
  const auto line_at = [&](std::size_t offset) {
    line += std::count(original.data() + counted, original.data() + offset, '\n');
    counted = offset;
    return line;
  };
  std::vector<std::size_t> constexpr_places;
  for (const Declaration& declaration : outline(original)) {
    const auto next = refused.lower_bound(line_at(declaration.begin));
    if (next != refused.end() && *next <= line_at(declaration.end) && !declaration.is_device_code &&
        !declaration.defines_type) {
      if (declaration.constexpr_at) {
        constexpr_places.push_back(*declaration.constexpr_at);
      } else {
        blank(text, declaration);
      }
    }
  }
  for (const std::size_t at : constexpr_places | std::views::reverse) {
    text.insert(at, "__device__ ");
  }
  return text != original;
}

/// NVRTC compiles only device code, and names the host code that it meets. That cannot affect a
/// kernel, so it is left out and the build is tried again.
Result<Artifact> build_device_code(const Compiler& compiler, BuildRequest& request) {
  for (bool is_whole = true;; is_whole = false) {
    Result<Artifact> built = compiler.build(request);
    if (built || built.error().code != Code::kCompileError || !request.source) {
      return built;
    }
    if (!remove_host_code(*request.source, request.path, built.error().message)) {
      return is_whole ? built
                      : fail(Code::kCompileError,
                             "{}\nThe source's host functions and variables were left out; mark "
                             "those that a kernel uses __device__",
                             trim(built.error().message));
    }
  }
}

}  // namespace

Result<Artifact> build_for_gpu(const Stack& stack, BuildRequest request) {
  const Compiler compiler(stack);
  const auto target = compile::CudaTarget::parse(request.target);
  if (!target || target->capability < kFirstWithOwnFeatures || target->suffix != '\0') {
    return build_device_code(compiler, request);
  }
  request.target += 'a';
  Result<Artifact> built = build_device_code(compiler, request);
  if (built || built.error().message.find("--gpu-architecture") == std::string::npos) {
    return built;
  }
  // NVRTC is asked only after a failure, so that a hit in the cache starts no process.
  STOKER_ASSIGN(const bool supported, installed_nvrtc_supports(stack, target->capability));
  request.target = supported ? fmt::format("sm_{}", target->capability)
                             : fmt::format("sm_{0},compute_{0}", kFallbackCapability);
  return build_device_code(compiler, request);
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
