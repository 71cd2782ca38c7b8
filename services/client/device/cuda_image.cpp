#include "services/client/device/cuda_image.h"

#include <algorithm>
#include <limits>
#include <map>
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

/// Returns the lines of the source that have an error with these words.
std::set<uint32_t> lines_with_error(const Path& path, std::string_view log,
                                    std::string_view words) {
  std::set<uint32_t> lines;
  for (const Diagnostic& each : parse_diagnostics(log)) {
    if (each.severity == Diagnostic::Severity::kError &&
        Path(each.file).filename() == path.filename() &&
        each.message.find(words) != std::string::npos) {
      lines.insert(each.line);
    }
  }
  return lines;
}

/// Returns the declarations that NVRTC's errors show to be host code, in order. NVRTC says nothing
/// of a host template's instances, which must go with it.
std::vector<Declaration> find_host_code(std::string_view text, const Path& path,
                                        std::string_view log) {
  const auto refused = lines_with_error(path, log, "allowed in JIT mode");
  const auto not_in_std = lines_with_error(path, log, R"("std" has no member)");
  const std::vector<Declaration> all = outline(text);
  std::vector<Declaration> found;
  // For each name of a function so far, whether all that have it are blanked.
  std::map<std::string, bool> is_gone;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Declaration& each = all[i];
    const auto has_one_of = [&](const std::set<uint32_t>& lines) {
      return lines.lower_bound(each.first_line) != lines.upper_bound(each.last_line);
    };
    // An error has only a line, which does not say which of several declarations it is about.
    const bool shares_line = (i > 0 && all[i - 1].last_line == each.first_line) ||
                             (i + 1 < all.size() && all[i + 1].first_line == each.last_line);
    const auto primary = is_gone.find(each.instance_of);
    const bool is_host_code = !each.is_device_code && !each.defines_type &&
                              ((has_one_of(refused) && !(shares_line && each.may_be_constant)) ||
                               (each.uses_std_name && has_one_of(not_in_std)) ||
                               (primary != is_gone.end() && primary->second));
    if (is_host_code) {
      found.push_back(each);
    }
    if (!each.name.empty()) {
      is_gone.try_emplace(each.name, true).first->second &= is_host_code && !each.constexpr_at;
    }
  }
  return found;
}

/// Blanks the source's host code, and returns whether there was any. Types and constants stay, and
/// constexpr functions become device code. Without one of those a kernel might still build, with
/// another specialization, overload or constant in its place.
bool remove_host_code(std::string& text, const Path& path, std::string_view log) {
  const std::string original = text;
  const std::vector<Declaration> host_code = find_host_code(original, path, log);
  for (const Declaration& declaration : host_code | std::views::reverse) {
    if (declaration.constexpr_at) {
      text.insert(*declaration.constexpr_at, "__device__ ");
    } else {
      blank(text, declaration);
    }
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
