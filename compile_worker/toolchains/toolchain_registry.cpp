#include "compile_worker/toolchains/toolchain_registry.h"

#include <algorithm>

#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kToolchainsKept = 8;

}  // namespace

Toolchains::Toolchains(const Workshop& workshop, Memo memo, host::Metrics& metrics)
    : workshop_(workshop), memo_(std::move(memo)), meters_(metrics) {}

Result<Installation> Toolchains::survey(const ToolchainName& name) const {
  STOKER_ASSIGN(const ToolchainKind* kind, ToolchainKind::named(name.kind));
  Result<Installation> found = kind->survey(workshop_.launcher, memo_, name);
  if (found && found->name.digest != name.digest) {
    return fail(Code::kUnsupported, "the {} at {} here is not the client's", name.kind,
                name.program);
  }
  return found;
}

Result<Installation> Toolchains::locate(const ToolchainKind& kind,
                                        const ToolchainName& name) const {
  auto found = survey(name);
  if (found || kind.find_own == nullptr) {
    return found;
  }
  const auto own = kind.find_own({workshop_.launcher, memo_, current_environment(), "/"});
  return own && own->name.digest == name.digest ? own : found;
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

  STOKER_ASSIGN(const ToolchainKind* kind, ToolchainKind::named(name.kind));
  STOKER_ASSIGN(Installation installation, locate(*kind, name));
  STOKER_ASSIGN(auto root, workshop_.sandbox.make_root(installation, workshop_.scratch));
  STOKER_TRY(survey(installation.name));  // It did not change while it was being copied.
  log::info("using the {} at {} ({})", name.kind, installation.name.program, name.digest.hex());
  known_.push_front(kind->make(workshop_, std::move(installation), std::move(root), meters_));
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
