#pragma once

#include <functional>
#include <memory>

#include "checkpoint_stager/save/storage_tasks.h"

namespace stoker::checkpoint {

/// Suspends one attempt's writes while storage cannot take them. No write is begun during the wait,
/// so no slot is tied up and training can go on saving to memory. A probe, repeated at growing
/// intervals, finds out when to try again. Use it only on the loop's thread.
class StorageWait {
 public:
  StorageWait(StagerContext& context, std::shared_ptr<AttemptFlags> flags)
      : context_(context), flags_(std::move(flags)) {}

  /// What the wait calls, on the loop. Timers hold copies of these, so they must keep the
  /// `StorageWait` itself alive, as by holding a shared pointer to its attempt.
  struct Callbacks {
    /// Is given a failed probe's error, and returns whether to go on waiting.
    std::function<bool(const Error&)> keeps_waiting;
    std::function<void()> resume;
  };

  [[nodiscard]] bool is_active() const { return is_active_; }
  /// The latest error from storage.
  [[nodiscard]] const Error& cause() const { return cause_; }

  /// Begins to wait, unless a wait is active already. It calls `callbacks.resume` once a probe
  /// succeeds, or `callbacks.keeps_waiting` returns false.
  void begin(const std::shared_ptr<Claim>& claim, const Error& cause, const Callbacks& callbacks);
  /// Ends the wait without calling `resume`. This is for a caller that wants writes tried now, such
  /// as a restart that should not wait for the next probe.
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
