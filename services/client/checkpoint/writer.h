#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "services/client/checkpoint/save_tracker.h"
#include "services/contracts/checkpoint/steps.h"
#include "services/contracts/checkpoint/writer_options.h"
#include "stoker/stack.h"

namespace stoker::checkpoint {

class Save;
class WriterSession;

/// What `Writer::begin` needs to know of a save. The bytes that it points to are copied.
struct SaveRequest {
  int64_t step = 0;
  std::shared_ptr<const Plan> plan = {};
  std::span<const std::string_view> values = {};  ///< One for each item that is not a tensor.
  std::string_view structure = {};  ///< The caller's own description of how the state nests.
  /// False keeps the step in memory only, until a wait, `close` or this process's death.
  bool durable = true;
  /// A writer with a directory saves only its steps, and one without saves only folders and files.
  Target target = StepTarget{};
  /// The caller will do nothing until the save is durable. A large save then gains nothing from a
  /// new slot, and is written through unless one that fits has been made already.
  bool is_awaited = false;
  Metrics metrics = {};
};

/// How a job ends its saves.
enum class Ending : uint8_t {
  /// The job is done. Closing waits for every rank's parts, and the stager then frees the slots.
  kFinished,
  /// The job may be restarted, so the stager keeps its slots unless the process then exits with 0.
  /// The other ranks may be stuck waiting for this one, so closing waits only a few seconds for
  /// their parts.
  kAbrupt,
};

/// Makes one rank's saves, for both the C++ `Checkpointer` and the Python package. It connects to
/// the stager at its first use. Thread-safe, but only one save may be unsealed at a time.
///
/// Ranks match up their saves by counting calls of `begin` and `abandon`, including those that
/// fail, so every rank must make the same calls in the same order.
///
/// The stager treats a writer that is destroyed without `close` like a process that has died. In a
/// forked child a writer cannot save, and leaves its parent's saves alone.
class Writer : public std::enable_shared_from_this<Writer> {
 public:
  /// Validates the options. It does not contact the stager.
  static Result<std::shared_ptr<Writer>> create(const Stack& stack, WriterOptions options);

  [[nodiscard]] const WriterOptions& options() const { return options_; }

  /// Lets the first save be at or below an existing step.
  void allow_overwrite();
  /// Has slots made and pre-faulted in the background, so that the first save need not wait for
  /// that. `value_size` estimates the size of the values and the structure. It adds a warning now
  /// if the stager's budget could never hold a slot.
  void reserve(const Plan& plan, Bytes value_size);
  /// Whether slots are being made in the background, which `slots` may not list yet.
  [[nodiscard]] bool is_reserving() const { return reserving_; }
  /// Has later slots made on that NUMA node while it has room, or anywhere if it is -1.
  void prefer_memory_node(int32_t node);
  /// Begins a save: gets a slot, which may mean waiting for storage, and copies the values and the
  /// structure into it. The `Save` may instead be skipped or have no slot. If this is interrupted,
  /// calling it again for the same step continues the same save.
  Result<std::shared_ptr<Save>> begin(const SaveRequest& request);
  /// Call this instead of `begin` if this rank cannot take part in a save. The other ranks' saves
  /// then fail without waiting for it.
  void abandon(int64_t step, const std::string& reason);
  /// Returns, as one error, the failures that the caller has not been given yet, by this or a wait.
  Status check() { return in_forked_child() ? Status() : tracker_.unreported_failure(); }
  /// Returns and clears the warnings, such as those of skipped steps and of NaNs.
  std::vector<std::string> take_warnings();
  [[nodiscard]] std::vector<std::shared_ptr<const Slot>> slots() const { return tracker_.slots(); }
  /// Sends the newest step to storage, waits for the pending saves, and returns what `check` would.
  /// It also fails if the newest step is not durable and the caller has not been told why. For a
  /// writer that has not saved, that is the step which it restored from what a dead job left in
  /// memory. If it is interrupted, it may be called again.
  Status close(Ending ending);

  // The rest serves `restore_step`, and needs a directory.

  /// Reaches the stager, and waits until it has written what is queued for the directory. If no
  /// stager can start, this only warns, since storage still serves a restore. With `may_use_memory`
  /// it waits as `await_writes_unless_in_memory` does, and returns what that returns.
  Result<std::string> prepare_restore(bool may_use_memory);
  /// Returns the connection to the stager that `prepare_restore` reached, or null.
  std::shared_ptr<rpc::Channel> stager_for_restore();
  /// Notes that the job has seen every change to the directory up to that time. It may then save
  /// any step, unless someone else changes the directory first. `restored` is the step that it
  /// took.
  void note_restore(uint64_t seen_until, const std::optional<Step>& restored);
  /// Waits until that save is durable, if it is one of this writer's.
  Status store_staged(const SaveInfo& save);
  /// Claims the directory, and records there that a stored step is now the newest.
  Status rewind(int64_t step);
  /// Has the stager commit the steps whose parts are all durable. If it cannot, the next claim
  /// will.
  void finish_commits();

 private:
  friend class Save;

  explicit Writer(WriterOptions options);
  [[nodiscard]] bool in_forked_child() const;
  /// Returns null once the writer is closed, and in a forked child.
  [[nodiscard]] std::shared_ptr<WriterSession> session() const;
  /// Returns the number of the next save, or that of the interrupted save if `label` is the same.
  uint64_t take_sequence(const std::string& label);
  Result<Target> check_target(const SaveRequest& request) const;
  Status fill(const SaveRequest& request, Save& save);
  void warn_of_memory(std::string_view reason);
  void reserve_in_background(Bytes size);
  Status await_pending(WriterSession& session, bool waits_for_all_ranks);
  Status await_restored_step(WriterSession& session);

  const WriterOptions options_;
  const pid_t pid_;
  SaveTracker tracker_;
  std::atomic<uint64_t> newest_sealed_ = 0;  ///< A sequence number.
  std::atomic<bool> filling_ = false;
  std::atomic<bool> has_stager_ = false;       ///< Whether `prepare_restore` reached one.
  std::atomic<bool> has_predecessor_ = false;  ///< A restore did not wait for a dead job's writes.
  std::atomic<bool> warned_of_locking_ = false;
  std::atomic<bool> warned_of_memory_ = false;

  mutable std::mutex mutex_;  ///< Guards the four members below, and `reserver_`.
  uint64_t sequence_ = 0;
  std::optional<Submission> interrupted_;      ///< The last `begin`, if that was interrupted.
  std::optional<SaveInfo> restored_unstored_;  ///< The restored step, if it was left behind.
  std::shared_ptr<WriterSession> session_;
  std::atomic<bool> reserving_ = false;
  std::jthread reserver_;
};

}  // namespace stoker::checkpoint
