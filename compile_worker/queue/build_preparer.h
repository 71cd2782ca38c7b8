#pragma once

#include <capnp/blob.h>
#include <capnp/list.h>

#include <functional>
#include <list>
#include <mutex>
#include <optional>

#include "common/thread_pool.h"
#include "compile_worker/toolchains/toolchain_registry.h"

namespace stoker::compile {

/// Does the disk work that comes before the queue, in order, on a thread of its own. A pool that
/// is stuck here still answers pings, so its clients have to be told to stop waiting.
class BuildPreparer {
 public:
  BuildPreparer(ToolchainRegistry& toolchains, InputStore& inputs, const Clock& clock)
      : toolchains_(toolchains), inputs_(inputs), clock_(clock) {}

  /// Runs `work` on the intake's thread. If that is or gets stuck, calls `give_up`, if given, and
  /// may then drop `work` or yet run it.
  void submit(std::function<void()> work, std::function<void(const Error&)> give_up = {});
  /// An error while one piece of work has been running for too long. Thread-safe.
  Status health() const;
  /// If there is such an error, gives up on all that waits. Thread-safe.
  void fail_waiting_if_stuck();

  // The rest is for `work` alone.

  /// Null if inputs have yet to be added, and then their digests are in `missing`.
  Result<std::shared_ptr<const ReadyBuild>> prepare(const BuildSpec& spec,
                                                    std::vector<Digest>& missing);
  Status add_inputs(capnp::List<capnp::Data>::Reader files);
  ToolchainRegistry& toolchains() { return toolchains_; }

 private:
  ToolchainRegistry& toolchains_;
  InputStore& inputs_;
  const Clock& clock_;
  mutable std::mutex mutex_;
  std::optional<Instant> working_since_;
  /// For each piece of work that has not ended, oldest first. Emptied once called.
  std::list<std::function<void(const Error&)>> give_ups_;
  ThreadPool thread_{1};
};

}  // namespace stoker::compile
