#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "services/client/checkpoint/ledger.h"
#include "services/contracts/checkpoint/writer_options.h"
#include "services/rpc/channel.h"

namespace stoker::checkpoint {

/// A writer's conversation with its stager. When that dies, the next call reaches or starts
/// another and resubmits what the ledger has pending. Outcomes go into the ledger. Thread-safe.
class WriterSession {
 public:
  WriterSession(WriterOptions options, rpc::ChannelOptions channel, SaveTracker& tracker);

  [[nodiscard]] const std::shared_ptr<rpc::Channel>& channel() const { return channel_; }
  /// Connects, and starts a stager if need be.
  Status open();
  /// That of the stager which was last reached. Until then there is no limit.
  [[nodiscard]] Bytes memory_budget() const { return memory_budget_; }

  void allow_overwrite() { may_overwrite_ = true; }
  void note_restore(uint64_t seen_until);
  /// Greater at each call, and than the time of every change that the job has seen.
  uint64_t next_saved_at();

  /// Has slots of that size made, and maps them.
  Status reserve(Bytes size);

  struct Grant {
    enum class Kind : uint8_t { kSlot, kWriteThrough, kSkipped };
    Kind kind = Kind::kSlot;
    std::shared_ptr<const Slot> slot = {};
    bool is_new = false;
    std::string reason = {};  ///< Why there is no slot.
    uint64_t session = 0;
  };
  /// Claims the directory if need be, and notes in `save` where it goes.
  Result<Grant> acquire(Submission& save, Bytes size, bool wants_slot);
  /// `save` is pending in the ledger already. `granted_in` is its grant's session.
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
  /// Does not wait, and does nothing if no stager is connected.
  void abort(const Submission& save, const std::string& reason);

  /// Fetches outcomes, once that of `until` is among them; 0 waits for none.
  Status wait(uint64_t until, Deadline deadline);
  Status rewind(int64_t step);
  Status finish_commits();
  /// Only an interruption fails it. A later call of any kind starts a new session.
  Status close(bool keep_snapshot);

 private:
  /// Which directory the job has looked at, and the newest change that it found there.
  struct Seen {
    std::string identity;
    std::string directory_id;
    uint64_t until = 0;
  };

  template <class Operation>
  auto with_reconnects(const Operation& operation) -> decltype(operation());
  Status connect();
  Result<DirectoryView> locate(const Target& target);
  Environment fresh_account();
  /// `required_id` is for saves that were made for a directory with that id.
  Status claim(std::optional<int64_t> first_step, const std::string& required_id = "");
  /// Has a new stager claim the directory that the saves under way were made for.
  Status resume_claim();
  Status resubmit_pending();
  Status submit(const Submission& save, bool resubmitted, std::vector<Fd> stream = {});
  Result<std::pair<std::shared_ptr<const Slot>, bool>> map(uint64_t id, std::string lock_refusal,
                                                           Fd descriptor);

  const WriterOptions options_;
  SaveTracker& tracker_;
  const std::shared_ptr<rpc::Channel> channel_;
  std::atomic<bool> may_overwrite_ = false;
  std::atomic<Bytes> memory_budget_ = Bytes{UINT64_MAX};

  /// Held across calls to the stager, during which a Python signal handler may call in again.
  std::recursive_mutex mutex_;
  std::atomic<uint64_t> session_ = 0;  ///< The channel's, once the stager knows this writer.
  std::atomic<bool> ever_connected_ = false;
  std::weak_ptr<const Plan> stagers_plan_;
  std::optional<DirectoryView> directory_;  ///< As of the last save.
  std::optional<Seen> seen_;
  /// The step of the first save, for as long as an outage keeps the claim from being checked.
  std::optional<int64_t> unchecked_first_step_;
  bool has_claimed_ = false;
  bool is_claim_current_ = false;
  std::string directory_id_;
  uint64_t latest_saved_at_ = 0;
};

}  // namespace stoker::checkpoint
