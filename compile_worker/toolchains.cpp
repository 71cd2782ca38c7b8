#include "compile_worker/toolchains.h"

#include <algorithm>

#include "compile_worker/gcc_toolchain.h"
#include "compile_worker/nvrtc_toolchain.h"
#include "services/client/compile/gcc_installation.h"
#include "services/client/compile/nvrtc_plan.h"
#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kToolchainsKept = 4;

}  // namespace

Toolchains::Toolchains(const Workshop& workshop, Memo memo, host::Metrics& metrics)
    : workshop_(workshop),
      memo_(std::move(memo)),
      precompiled_builds_(metrics.counter("stoker_compile_precompiled_builds_total",
                                          "Builds that used a resident precompiled header.")) {}

Result<Installation> Toolchains::survey(const ToolchainName& name) const {
  Result<Installation> found = fail(Code::kUnsupported, "this pool has no {} toolchain", name.kind);
  if (name.kind == "gcc") {
    found = survey_gcc(workshop_.launcher, memo_, name.program, name.search_path);
  } else if (name.kind == "nvrtc") {
    found =
        survey_nvrtc(workshop_.launcher, memo_, program_directory() / "stoker-nvrtc", name.program);
  }
  if (found && found->name.digest != name.digest) {
    return fail(Code::kUnsupported, "the pool's {} is not the client's", name.program);
  }
  return found;
}

Result<std::shared_ptr<Toolchain>> Toolchains::find(const ToolchainName& name, bool trusted) {
  const Digest id = Hasher().field(name.kind).field(name.digest).finish();
  const auto known = std::ranges::find(known_, id, [](auto& entry) { return entry.first; });
  if (known != known_.end()) {
    known_.splice(known_.begin(), known_, known);
    return known->second;
  }
  if (!trusted) {
    return fail(Code::kUnsupported, "this pool does not have {}", name.program);
  }

  STOKER_ASSIGN(Installation installation, survey(name));
  STOKER_ASSIGN(auto root, workshop_.sandbox.make_root(installation, workshop_.scratch));
  STOKER_TRY(survey(name));  // It did not change while it was being copied.
  std::shared_ptr<Toolchain> toolchain;
  if (name.kind == "gcc") {
    toolchain = std::make_shared<GccToolchain>(workshop_, std::move(installation), std::move(root),
                                               precompiled_builds_);
  } else {
    toolchain =
        std::make_shared<NvrtcToolchain>(workshop_, std::move(installation), std::move(root));
  }
  log::info("using {} ({})", name.program, name.digest.hex());
  known_.emplace_front(id, toolchain);
  if (known_.size() > kToolchainsKept) {
    known_.pop_back();
  }
  return toolchain;
}

Status Toolchains::check_unchanged(const ToolchainName& name) const {
  if (!workshop_.sandbox.is_confined()) {
    STOKER_TRY(survey(name));
  }
  return {};
}

}  // namespace stoker::compile
