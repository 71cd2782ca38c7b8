#pragma once

#include <functional>
#include <memory>

#include "checkpoint_stager/save/storage_tasks.h"

namespace stoker::checkpoint {

/// One attempt's wait for storage to take its steps again. While it lasts no write is begun, so no
/// slot is tied up and no save has to wait. A probe that needs no slot finds out when to try again.
/// For the loop's thread only.
class StorageWait {
 public:
  StorageWait(StagerContext& context, std::shared_ptr<AttemptFlags> flags)
      : context_(context), flags_(std::move(flags)) {}

  /// These must keep the wait alive for as long as they are held.
  struct Callbacks {
    /// Whether a probe that failed so is a reason to go on waiting.
    std::function<bool(const Error&)> keeps_waiting;
    std::function<void()> resume;
  };

  [[nodiscard]] bool is_active() const { return is_active_; }
  [[nodiscard]] const Error& cause() const { return cause_; }

  /// Calls `callbacks.resume` once a probe succeeds, or the owner no longer wants to wait.
  void begin(const std::shared_ptr<Claim>& claim, const Error& cause, const Callbacks& callbacks);
  /// Lets writes be tried now, as for a restart that must not wait for the next probe.
  void end();
  /// A write has succeeded, so the next wait starts with short pauses again.
  void note_success() { pause_ = {}; }

 private:
  void probe_later(const std::shared_ptr<Claim>& claim, const Callbacks& callbacks);

  StagerContext& context_;
  const std::shared_ptr<AttemptFlags> flags_;
  bool is_active_ = false;
  uint64_t serial_ = 0;  ///< Counts the waits, so that a probe of an earlier one is ignored.
  Error cause_;
  Duration pause_{};
};

}  // namespace stoker::checkpoint
