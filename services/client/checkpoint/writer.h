#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "services/client/checkpoint/ledger.h"
#include "services/client/checkpoint/writer_options.h"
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
  /// For a writer with no directory: the checkpoint directory to write, or the archive.
  Path path = {};
};

/// One rank's saves. Thread-safe, with one unsealed save at a time. It reaches the stager at the
/// first `reserve` or `begin`. Ranks number their saves by counting calls of `begin` and `abandon`,
/// failed ones too. Destroying it without `close` is, to the stager, this process's death. It is
/// of no use in a forked child, and does no harm there.
class Writer : public std::enable_shared_from_this<Writer> {
 public:
  static Result<std::shared_ptr<Writer>> create(const Stack& stack, WriterOptions options);

  /// Lets the first save be at or below an existing step.
  void allow_overwrite();
  /// The same, for a job that has read the directory.
  void note_restore();
  /// Starts making and pre-faulting slots in the background.
  void reserve(const Plan& plan, Bytes value_size);
  /// Takes a slot, and copies the values and the structure into it.
  Result<std::shared_ptr<Save>> begin(const SaveRequest& request);
  /// In place of `begin`: makes the other ranks' saves fail.
  void abandon(int64_t step, const std::string& reason);
  /// Before a restore: hands pending saves to a new stager if theirs has died, and starts one that
  /// may have a peer.
  Status resubmit();
  /// Returns, once and as one error, the failures that no wait has returned.
  Status check() { return in_forked_child() ? Status() : ledger_.unreported_failure(); }
  /// Returns, once, the trouble that is no failure: skipped steps, and memory that is not locked.
  std::vector<std::string> take_warnings();
  [[nodiscard]] std::vector<std::shared_ptr<const Slot>> slots() const { return ledger_.slots(); }
  /// Sends the newest step to storage, waits for what is pending, and does `check`.
  /// `keep_snapshot` is for a job that is ending abruptly: its memory is kept for a restart, and
  /// the other ranks, which may be stuck waiting for this one, are given only a few seconds.
  Status close(bool keep_snapshot);

 private:
  friend class Save;

  explicit Writer(WriterOptions options);
  [[nodiscard]] bool in_forked_child() const;
  /// Null once closed.
  [[nodiscard]] std::shared_ptr<WriterSession> session() const;
  Result<Path> prepare_path(const SaveRequest& request) const;
  Status fill(const SaveRequest& request, Save& save);
  void reserve_in_background(Bytes size);
  Status await_pending(WriterSession& session, bool patient);

  const WriterOptions options_;
  const pid_t pid_;
  bool may_have_peer_ = false;
  Ledger ledger_;
  std::atomic<uint64_t> sequence_ = 0;
  std::atomic<uint64_t> newest_sealed_ = 0;
  std::atomic<bool> filling_ = false;
  std::atomic<bool> warned_of_locking_ = false;

  mutable std::mutex mutex_;
  std::shared_ptr<WriterSession> session_;
  std::atomic<bool> reserving_ = false;
  std::jthread reserver_;
};

}  // namespace stoker::checkpoint
