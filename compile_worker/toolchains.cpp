#include "compile_worker/toolchains.h"

#include <algorithm>

#include "compile_worker/gcc_toolchain.h"
#include "compile_worker/glsl_toolchain.h"
#include "compile_worker/nvrtc_toolchain.h"
#include "compile_worker/triton_toolchain.h"
#include "services/client/compile/gcc_installation.h"
#include "services/client/compile/glsl_plan.h"
#include "services/client/compile/nvrtc_plan.h"
#include "services/client/compile/real_compiler.h"
#include "services/client/compile/triton_plan.h"
#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kToolchainsKept = 8;

}  // namespace

Toolchains::Toolchains(const Workshop& workshop, Memo memo, host::Metrics& metrics)
    : workshop_(workshop),
      memo_(std::move(memo)),
      precompiled_builds_(metrics.counter("stoker_compile_precompiled_builds_total",
                                          "Builds that used a resident precompiled header.")),
      warm_workers_(metrics.gauge("stoker_compile_warm_workers",
                                  "Processes that have Triton loaded, busy or not.")) {}

Result<Installation> Toolchains::survey(const ToolchainName& name) const {
  Launcher& launcher = workshop_.launcher;
  Result<Installation> found = fail(Code::kUnsupported, "this pool has no {} toolchain", name.kind);
  if (name.kind == "gcc") {
    found = survey_gcc(launcher, memo_, name.program, name.search_path);
  } else if (name.kind == "nvrtc") {
    found = survey_nvrtc(launcher, memo_, program_directory() / "stoker-nvrtc", name.program);
  } else if (name.kind == "glsl") {
    found = survey_glsl(launcher, memo_, name.program);
  } else if (name.kind == "triton") {
    STOKER_ASSIGN(const TritonPaths paths, TritonPaths::of(name));
    found = survey_triton(launcher, memo_, paths);
  }
  if (found && found->name.digest != name.digest) {
    return fail(Code::kUnsupported, "the {} at {} here is not the client's", name.kind,
                name.program);
  }
  return found;
}

Result<Installation> Toolchains::locate(const ToolchainName& name) const {
  auto found = survey(name);
  if (found) {
    return found;
  }
  const Requester self{workshop_.launcher, memo_, current_environment(), "/"};
  auto own = found;
  if (name.kind == "gcc") {
    own = find_gcc(self, {});
  } else if (name.kind == "nvrtc") {
    own = find_nvrtc(self, program_directory());
  } else if (name.kind == "glsl") {
    own = find_glsl(self, program_directory());
  }
  return own && own->name.digest == name.digest ? own : found;
}

std::shared_ptr<Toolchain> Toolchains::make(Installation installation,
                                            TemporaryDirectory root) const {
  if (installation.name.kind == "gcc") {
    return std::make_shared<GccToolchain>(workshop_, std::move(installation), std::move(root),
                                          precompiled_builds_);
  }
  if (installation.name.kind == "nvrtc") {
    return std::make_shared<NvrtcToolchain>(workshop_, std::move(installation), std::move(root));
  }
  if (installation.name.kind == "glsl") {
    return std::make_shared<GlslToolchain>(workshop_, std::move(installation), std::move(root));
  }
  return std::make_shared<TritonToolchain>(workshop_, std::move(installation), std::move(root),
                                           warm_workers_);
}

Result<std::shared_ptr<Toolchain>> Toolchains::find(const ToolchainName& name) {
  STOKER_TRY(local_file_system().make_directories(workshop_.scratch));  // A cleaner may have been.
  const auto known = std::ranges::find_if(known_, [&](const auto& toolchain) {
    const ToolchainName& other = toolchain->installation().name;
    return other.kind == name.kind && other.digest == name.digest;
  });
  if (known != known_.end()) {
    if (check_unchanged(**known)) {
      known_.splice(known_.begin(), known_, known);
      return *known;
    }
    known_.erase(known);  // The requester may have the same one somewhere else.
  }

  STOKER_ASSIGN(Installation installation, locate(name));
  STOKER_ASSIGN(auto root, workshop_.sandbox.make_root(installation, workshop_.scratch));
  STOKER_TRY(survey(installation.name));  // It did not change while it was being copied.
  log::info("using the {} at {} ({})", name.kind, installation.name.program, name.digest.hex());
  known_.push_front(make(std::move(installation), std::move(root)));
  if (known_.size() > kToolchainsKept) {
    known_.pop_back();
  }
  return known_.front();
}

void Toolchains::cool(Duration idle) {
  for (const auto& toolchain : known_) {
    toolchain->cool(idle);
  }
}

Status Toolchains::check_unchanged(Toolchain& toolchain) const {
  const Installation& installation = toolchain.installation();
  if (!toolchain.has_whole_root()) {
    return fail(Code::kUnsupported, "something removed the pool's copy of {}", installation.driver);
  }
  if (workshop_.sandbox.is_confined() && installation.directories.empty()) {
    return {};  // Its jobs see only the copy.
  }
  if (const auto found = survey(installation.name); !found) {
    toolchain.cool(Duration::zero());
    return Error{Code::kUnsupported, found.error().message};
  }
  return {};
}

}  // namespace stoker::compile
