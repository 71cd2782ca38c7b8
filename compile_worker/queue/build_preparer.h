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

/// Does the disk work that a build needs before it can be queued: storing uploads, finding the
/// toolchain, and laying out the inputs. The work runs in order on one thread, which is why the
/// input store and the toolchain registry need no locks.
///
/// If the disk hangs, the event loop still answers pings, and clients would wait for ever. So this
/// class notices when its thread is stuck, and fails the requests that wait for it.
class BuildPreparer {
 public:
  /// All three arguments must outlive the preparer.
  BuildPreparer(ToolchainRegistry& toolchains, InputStore& inputs, const Clock& clock)
      : toolchains_(toolchains), inputs_(inputs), clock_(clock) {}

  /// Queues `work` for the preparer's thread. If the thread is stuck now or gets stuck, or if
  /// `work` throws, `give_up` is called with the error. Work that was already queued still runs
  /// later, so it must be harmless after `give_up`. Thread-safe.
  void submit(std::function<void()> work, std::function<void(const Error&)> give_up = {});
  /// `Overloaded` while one piece of work has been running for too long. Thread-safe.
  Status health() const;
  /// If `health` is an error, calls `give_up` for all the work that has not ended. Call it
  /// regularly. Thread-safe.
  void fail_waiting_if_stuck();

  // The functions below may be called only from submitted work.

  /// Finds the build's toolchain, lays out its inputs and computes its cache key. If inputs have
  /// yet to be added, it returns null and puts their digests in `missing`.
  Result<std::shared_ptr<const ReadyBuild>> prepare(const BuildSpec& spec,
                                                    std::vector<Digest>& missing);
  /// Stores the contents of input files.
  Status add_inputs(capnp::List<capnp::Data>::Reader files);
  ToolchainRegistry& toolchains() { return toolchains_; }

 private:
  ToolchainRegistry& toolchains_;
  InputStore& inputs_;
  const Clock& clock_;
  mutable std::mutex mutex_;
  std::optional<Instant> working_since_;
  /// The `give_up` of each piece of work that has not ended, oldest first. One that has been called
  /// is left empty.
  std::list<std::function<void(const Error&)>> give_ups_;
  ThreadPool thread_{1};
};

}  // namespace stoker::compile
