#pragma once

#include <list>
#include <memory>

#include "compile_worker/toolchain.h"
#include "services/host/metrics.h"

namespace stoker::compile {

/// The toolchains that this pool has been asked for lately, by digest.
class Toolchains {
 public:
  Toolchains(const Workshop& workshop, Memo memo, host::Metrics& metrics);

  /// One that is not known yet is looked for where the requester has it, which runs its programs
  /// outside the sandbox; so that happens only if the requester is `trusted`. Not thread-safe.
  Result<std::shared_ptr<Toolchain>> find(const ToolchainName& name, bool trusted);

  /// Whether a build that has just ended can have used no other toolchain. Thread-safe.
  Status check_unchanged(const ToolchainName& name) const;

 private:
  Result<Installation> survey(const ToolchainName& name) const;

  const Workshop& workshop_;
  Memo memo_;
  host::Counter& precompiled_builds_;
  std::list<std::pair<Digest, std::shared_ptr<Toolchain>>> known_;  ///< The latest used first.
};

}  // namespace stoker::compile
