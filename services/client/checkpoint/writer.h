#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "services/client/checkpoint/ledger.h"
#include "services/contracts/checkpoint/steps.h"
#include "services/contracts/checkpoint/writer_options.h"
#include "stoker/stack.h"

namespace stoker::checkpoint {

class Save;
class WriterSession;

struct SaveRequest {
  int64_t step = 0;
  std::shared_ptr<const Plan> plan = {};
  std::span<const std::string_view> values = {};  ///< One for each item that is no tensor.
  std::string_view structure = {};
  /// False keeps the step in memory only, until a wait, `close` or this process's death.
  bool durable = true;
  /// A writer with a directory saves only its steps, and one without saves only folders and files.
  Target target = StepTarget{};
  /// The caller will do nothing until the save is durable. A large save then gains nothing from a
  /// new slot, and is written through unless one that fits has been made already.
  bool is_awaited = false;
};

/// How a job ends its saves.
enum class Ending : uint8_t {
  /// It is done, so it waits for every rank, and its memory is freed.
  kFinished,
  /// It may be restarted, so its memory is kept unless the process then exits with 0. The other
  /// ranks may be stuck waiting for this one, so they are given only a few seconds.
  kAbrupt,
};

/// One rank's saves. Thread-safe, with one unsealed save at a time. It reaches the stager at its
/// first use. Ranks number their saves by counting calls of `begin` and `abandon`, failed ones too.
/// Destroying it without `close` is, to the stager, this process's death. It is of no use in a
/// forked child, and does no harm there.
class Writer : public std::enable_shared_from_this<Writer> {
 public:
  static Result<std::shared_ptr<Writer>> create(const Stack& stack, WriterOptions options);

  [[nodiscard]] const WriterOptions& options() const { return options_; }

  /// Lets the first save be at or below an existing step.
  void allow_overwrite();
  /// Starts making and pre-faulting slots in the background. It warns now if none can ever fit.
  void reserve(const Plan& plan, Bytes value_size);
  /// Takes a slot, and copies the values and the structure into it. If it is interrupted, calling
  /// it again for the same step continues the same save.
  Result<std::shared_ptr<Save>> begin(const SaveRequest& request);
  /// In place of `begin`: makes the other ranks' saves fail.
  void abandon(int64_t step, const std::string& reason);
  /// Returns, once and as one error, the failures that no wait has returned.
  Status check() { return in_forked_child() ? Status() : tracker_.unreported_failure(); }
  /// Returns, once, the trouble that is no failure, such as skipped steps and NaNs.
  std::vector<std::string> take_warnings();
  [[nodiscard]] std::vector<std::shared_ptr<const Slot>> slots() const { return tracker_.slots(); }
  /// Sends the newest step to storage, waits for what is pending, and does `check`. It fails unless
  /// the newest step is durable or the caller has been told why not. If it is interrupted, it may
  /// be called again.
  Status close(Ending ending);

  // The rest serves `restore_step`, and needs a directory.

  /// Reaches the stager, and waits until it has written what is queued for the directory. If no
  /// stager can start, this only warns, since storage still serves a restore.
  Status prepare_restore();
  /// What storage and this writer's stager hold.
  Result<Listing> list();
  /// Notes that the job has seen every change to the directory up to that time. It may then save
  /// any step, unless someone else changes the directory first.
  void note_restore(uint64_t seen_until);
  /// Waits until that save is durable, if it is one of this writer's.
  Status store_staged(const SaveInfo& save);
  /// Claims the directory, and makes a stored step the newest for good.
  Status rewind(int64_t step);
  /// Has the stager commit the steps whose parts are all durable. If it cannot, the next claim
  /// will.
  void finish_commits();

 private:
  friend class Save;

  explicit Writer(WriterOptions options);
  [[nodiscard]] bool in_forked_child() const;
  /// Null once closed.
  [[nodiscard]] std::shared_ptr<WriterSession> session() const;
  uint64_t take_sequence(const std::string& label);
  Result<Target> check_target(const SaveRequest& request) const;
  Status fill(const SaveRequest& request, Save& save);
  void warn_of_memory(std::string_view reason);
  void reserve_in_background(Bytes size);
  Status await_pending(WriterSession& session, bool waits_for_all_ranks);

  const WriterOptions options_;
  const pid_t pid_;
  SaveTracker tracker_;
  std::atomic<uint64_t> newest_sealed_ = 0;
  std::atomic<bool> filling_ = false;
  std::atomic<bool> has_stager_ = false;
  std::atomic<bool> warned_of_locking_ = false;
  std::atomic<bool> warned_of_memory_ = false;

  mutable std::mutex mutex_;
  uint64_t sequence_ = 0;
  std::optional<Submission> interrupted_;  ///< The last `begin`, if that was interrupted.
  std::shared_ptr<WriterSession> session_;
  std::atomic<bool> reserving_ = false;
  std::jthread reserver_;
};

}  // namespace stoker::checkpoint
