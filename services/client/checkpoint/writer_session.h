#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "services/client/checkpoint/save_tracker.h"
#include "services/contracts/checkpoint/writer_options.h"
#include "services/rpc/channel.h"

namespace stoker::checkpoint {

/// Makes a writer's calls to its stager. If the stager dies, the next call reaches or starts
/// another, or waits for the one that the system starts, and submits the pending saves to it again.
/// The outcomes and warnings that replies carry go into the tracker. Thread-safe. Calls block, and
/// an interruption fails them with `Cancelled`.
class WriterSession {
 public:
  /// Who starts a stager when there is none.
  enum class StagerStarter : uint8_t {
    kClient,
    kUser,    ///< Starting is turned off, and the user may or may not be running one.
    kSystem,  ///< systemd or Kubernetes.
  };

  /// `tracker` must outlive the session.
  WriterSession(WriterOptions options, rpc::ChannelOptions channel, StagerStarter starter,
                SaveTracker& tracker);

  [[nodiscard]] const std::shared_ptr<rpc::Channel>& channel() const { return channel_; }
  /// Connects, and starts a stager if need be.
  Status open();
  /// Returns the memory budget of the stager that was last reached, or no limit if none has been.
  [[nodiscard]] Bytes memory_budget() const { return memory_budget_; }

  /// These three are as in `Writer`.
  void allow_overwrite() { may_overwrite_ = true; }
  void prefer_memory_node(int32_t node) { memory_node_ = node; }
  void note_restore(uint64_t seen_until);
  /// Returns the `saved_at` for a new save. It is the present time, raised if necessary above every
  /// earlier result and above the time of every change that the job has seen in the directory.
  uint64_t next_saved_at();

  /// Has slots of that size made, and maps them.
  Status reserve(Bytes size);

  /// The stager's answer to a request for a slot.
  struct Grant {
    enum class Kind : uint8_t { kSlot, kWriteThrough, kSkipped };
    Kind kind = Kind::kSlot;
    std::shared_ptr<const Slot> slot = {};
    bool is_new = false;      ///< This process had not mapped the slot before.
    std::string reason = {};  ///< Why there is no slot.
    uint64_t session = 0;     ///< The session in which it was granted.
  };
  /// Asks for a slot of `size`, after claiming the directory if necessary. It fills in the
  /// directory and its id in `save`. Unless `wants_slot` is set, the save is written through.
  Result<Grant> acquire(Submission& save, Bytes size, bool wants_slot);
  /// Tells the stager that the slot is full. `save` must be pending in the tracker already.
  /// `granted_in` is the session of its grant, which shows whether the stager has changed since.
  Status seal(const Submission& save, uint64_t granted_in);

  /// The client's end of a save that has no slot.
  struct Stream {
    Fd socket;
    SharedMemory buffer = {};
    uint64_t session = 0;
  };
  /// Seals a save that has no slot, and returns the stream that takes its file.
  Result<Stream> open_stream(const Submission& save);
  /// Whether the stager of that session has gone. If so, another has been reached.
  Result<bool> has_lost(uint64_t session);
  /// Tells the stager that this rank gives a save up. It does not wait for the answer, and does
  /// nothing if no stager is connected.
  void abort(const Submission& save, const std::string& reason);

  /// Waits until the save with the sequence number `until` has ended, and records the outcomes of
  /// all that have. If `until` is 0, it only fetches the outcomes. While the stager is away, it
  /// waits for the next only if the last did not store that save.
  Status wait(uint64_t until, Deadline deadline);
  Status rewind(int64_t step);
  Status finish_commits();
  /// Ends the session. With `keep_snapshot`, the stager keeps the slots for a restart. Only an
  /// interruption makes it fail. A later call of any kind starts a new session.
  Status close(bool keep_snapshot);

 private:
  /// Which directory the job has looked at, and the newest change that it found there.
  struct Seen {
    std::string identity;
    std::string directory_id;
    uint64_t until = 0;
  };

  /// Connects and calls `operation`, and repeats both for a while if the stager has gone.
  /// While the stager is away, `check_wait` may end the wait with an error.
  template <class Operation>
  auto with_reconnects(const Operation& operation, const std::function<Status()>& check_wait = {})
      -> decltype(operation());
  /// Whether there is no stager now, and someone else is expected to start one.
  [[nodiscard]] bool is_stager_away() const;
  /// Waits while that is so, but no longer than the job's timeout from when it was first seen.
  Status await_stager(const std::function<Status()>& check_wait);
  /// Finishes the pending saves whose slots show that a stager committed them before it went.
  void finish_committed();
  Status connect();
  /// Opens the directory that a save to `target` changes, as it is now.
  Result<DirectoryView> locate(const Target& target);
  /// Returns the job's present credentials for its object store, or none for a local directory.
  Environment fresh_account();
  /// Claims `directory_`. `first_step` is the step about to be saved, if any. If `required_id` is
  /// given, the claim fails unless the directory still has that id.
  Status claim(std::optional<int64_t> first_step, const std::string& required_id = "");
  /// Has a new stager claim the directory that the saves under way were made for.
  Status resume_claim();
  Status resubmit_pending();
  Status submit(const Submission& save, bool resubmitted, std::vector<Fd> stream = {});
  /// Maps a slot unless it is mapped already. Returns it, and whether it is newly mapped.
  Result<std::pair<std::shared_ptr<const Slot>, bool>> map(uint64_t id, std::string lock_refusal,
                                                           Fd descriptor);

  const WriterOptions options_;
  const StagerStarter starter_;
  const rpc::Endpoint endpoint_;
  SaveTracker& tracker_;
  const std::shared_ptr<rpc::Channel> channel_;
  std::atomic<bool> may_overwrite_ = false;
  std::atomic<int32_t> memory_node_ = -1;
  std::atomic<Bytes> memory_budget_ = Bytes{UINT64_MAX};

  /// Guards the members below that are not atomic. It is recursive because it is held across calls
  /// to the stager, during which a Python signal handler may start another save.
  std::recursive_mutex mutex_;
  /// The channel's session id, which is set only once the stager knows this writer and its saves.
  std::atomic<uint64_t> session_ = 0;
  std::atomic<bool> ever_connected_ = false;
  /// When to stop waiting for a stager that is away. It is `never` while there is a stager.
  std::atomic<Deadline> stager_due_ = Deadline::never();
  std::weak_ptr<const Plan> stagers_plan_;  ///< The plan last sent, which need not be sent again.
  std::optional<DirectoryView> directory_;  ///< The directory of steps, as of the last save.
  std::optional<Seen> seen_;
  /// The step of the first save, for as long as an outage keeps the claim from being checked.
  std::optional<int64_t> unchecked_first_step_;
  bool has_claimed_ = false;
  /// False once the stager or the directory has changed, or the job has restored, since the claim.
  bool is_claim_current_ = false;
  std::string directory_id_;
  uint64_t latest_saved_at_ = 0;
};

}  // namespace stoker::checkpoint
