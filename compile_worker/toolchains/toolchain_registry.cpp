#include "compile_worker/toolchains/toolchain_registry.h"

#include <algorithm>

#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kToolchainsKept = 8;

}  // namespace

ToolchainRegistry::ToolchainRegistry(const WorkspaceContext& workspace_context, Memo memo,
                                     host::Metrics& metrics)
    : workspace_context_(workspace_context), memo_(std::move(memo)), metrics_(metrics) {}

Result<Installation> ToolchainRegistry::identify(const ToolchainName& name) const {
  STOKER_ASSIGN(const ToolchainKind* kind, ToolchainKind::named(name.kind));
  Result<Installation> found = kind->identify(workspace_context_.launcher, memo_, name);
  if (found && found->name.digest != name.digest) {
    return fail(Code::kUnsupported, "the {} at {} here is not the client's", name.kind,
                name.program);
  }
  return found;
}

Result<Installation> ToolchainRegistry::locate(const ToolchainKind& kind,
                                               const ToolchainName& name) const {
  auto found = identify(name);
  if (found || kind.find_own == nullptr) {
    return found;
  }
  const auto own = kind.find_own({workspace_context_.launcher, memo_, current_environment(), "/"});
  return own && own->name.digest == name.digest ? own : found;
}

Result<std::shared_ptr<Toolchain>> ToolchainRegistry::find(const ToolchainName& name) {
  // A cleaner of temporary files may have removed the scratch directory.
  STOKER_TRY(local_file_system().make_directories(workspace_context_.scratch));
  const auto known = std::ranges::find_if(known_, [&](const auto& toolchain) {
    const ToolchainName& other = toolchain->installation().name;
    return other.kind == name.kind && other.digest == name.digest;
  });
  if (known != known_.end()) {
    if (check_unchanged(**known)) {
      known_.splice(known_.begin(), known_, known);
      return *known;
    }
    // It has changed where it was found, but the requester may have the original somewhere else.
    known_.erase(known);
  }

  STOKER_ASSIGN(const ToolchainKind* kind, ToolchainKind::named(name.kind));
  STOKER_ASSIGN(Installation installation, locate(*kind, name));
  STOKER_ASSIGN(auto root,
                workspace_context_.sandbox.make_root(installation, workspace_context_.scratch));
  // Identify it again, to be sure that it did not change while it was being copied.
  STOKER_TRY(identify(installation.name));
  log::info("using the {} at {} ({})", name.kind, installation.name.program, name.digest.hex());
  known_.push_front(
      kind->make(workspace_context_, std::move(installation), std::move(root), metrics_));
  if (known_.size() > kToolchainsKept) {
    known_.pop_back();
  }
  return known_.front();
}

void ToolchainRegistry::stop_idle_workers(Duration idle) {
  for (const auto& toolchain : known_) {
    toolchain->stop_idle_workers(idle);
  }
}

Status ToolchainRegistry::check_unchanged(Toolchain& toolchain) const {
  const Installation& installation = toolchain.installation();
  if (!toolchain.has_complete_root()) {
    return fail(Code::kUnsupported, "something removed the pool's copy of {}", installation.driver);
  }
  if (workspace_context_.sandbox.is_confined() && installation.directories.empty()) {
    // Its builds see only the copy, so changes to the original do not matter.
    return {};
  }
  if (const auto found = identify(installation.name); !found) {
    toolchain.stop_idle_workers(Duration::zero());
    return Error{Code::kUnsupported, found.error().message};
  }
  return {};
}

}  // namespace stoker::compile
