#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "checkpoint_stager/save/storage_wait.h"

namespace stoker::checkpoint {

/// This node's ranks of one run of a job. It decides when their sealed saves go to storage, and
/// sees each to a commit or a refusal. Ranks here hear of each other at once, and ranks elsewhere
/// through storage. For the loop's thread only; work under way keeps it alive.
class Attempt : public std::enable_shared_from_this<Attempt> {
 public:
  Attempt(StagerContext& context, WriterOptions options);

  [[nodiscard]] uint32_t world_size() const { return options_.world_size; }
  [[nodiscard]] bool is_live() const { return !present_.empty(); }
  [[nodiscard]] bool is_all_here() const { return ever_here_.size() == options_.world_size; }
  /// False if that rank is here already.
  bool join(uint32_t rank);
  /// Refuses the saves from `next_sequence` on, and sends the newest whole one to storage. Ranks on
  /// other nodes are told through `claim`, unless that is null.
  void leave(uint32_t rank, uint64_t next_sequence, bool has_died,
             const std::shared_ptr<Claim>& claim);

  /// Ranks here skip a save together: the first to get a slot, or to skip, decides.
  void admit(uint64_t sequence) { rounds_[sequence].is_admitted = true; }
  [[nodiscard]] bool is_admitted(uint64_t sequence) const;
  /// Null unless a rank has skipped it.
  [[nodiscard]] const Refusal* skipped(uint64_t sequence) const;

  /// Takes in a sealed save. One with no bytes has been written, or lost, by an earlier stager.
  void add(const std::shared_ptr<StagedSave>& save, bool is_requested);
  /// Says that `rank` will have no part in a save. `where` is absent if that is not known.
  void refuse(uint64_t sequence, uint32_t rank, const Refusal& refusal,
              const std::optional<Destination>& where);

  /// Sends a save to storage, for every rank here, because the job asks for that.
  void request(uint64_t sequence);
  /// The same for a reason of this node's own, which other nodes may not share.
  void flush(uint64_t sequence);
  /// Sends a save that has no slot to storage now, or skips it if storage cannot take it.
  void write_through(const std::shared_ptr<StagedSave>& save);
  /// Flushes every step held, back to the newest that is known to be complete.
  void flush_all();
  /// Tries again what waits for storage, without waiting for a probe to succeed.
  void retry_now();
  /// Offers credentials to its unfinished saves for that directory. False if it
  /// has none.
  bool refresh_stores(const DirectoryView& view);

  [[nodiscard]] bool waits_for_storage() const { return storage_wait_.is_active(); }
  /// Whether it has a step that only waits for an object store to come back.
  [[nodiscard]] bool is_in_outage() const;
  /// What keeps its saves from committing, if that is something that they wait for without limit.
  [[nodiscard]] std::optional<Error> obstacle() const;
  /// The same, once it has lasted for the job's timeout.
  [[nodiscard]] std::optional<Error> overdue() const;
  /// When the newest committed save was saved.
  [[nodiscard]] uint64_t committed_at() const { return committed_at_; }

 private:
  /// One save, across the ranks.
  struct Round {
    std::vector<std::shared_ptr<StagedSave>> saves;
    bool is_admitted = false;
    bool is_due = false;        ///< It goes to storage from this node.
    bool is_requested = false;  ///< The job has asked for that, so the other nodes' parts go too.
    bool is_polling = false;
    Instant written_at;
    std::optional<Refusal> refusal;
  };

  void write(const std::shared_ptr<StagedSave>& save);
  void on_written(const std::shared_ptr<StagedSave>& save, const Status& status, bool had_stream);
  void on_commit_tried(const Destination& destination, uint64_t sequence,
                       const CommitStatus& status);
  void await_others(uint64_t sequence, Round& round, const std::vector<uint32_t>& missing);
  void poll(uint64_t sequence);

  [[nodiscard]] bool has_unfinished_save() const;
  [[nodiscard]] bool is_retryable(const Destination& destination, const Error& error) const;
  void wait_for_storage(const Destination& destination, const Error& error);
  void resume();
  void retry_unreported_failure();

  void commit(StagedSave& save);
  void end_round(Round& round, const Refusal& refusal, bool discards_parts);
  void forget_old_rounds();

  StagerContext& context_;
  const WriterOptions options_;
  const std::shared_ptr<AttemptFlags> flags_ = std::make_shared<AttemptFlags>();
  std::set<uint32_t> present_;
  std::set<uint32_t> ever_here_;
  std::map<uint32_t, uint64_t> departures_;  ///< Each absent rank's first missing save.
  bool has_lost_a_rank_ = false;
  std::map<uint64_t, Round> rounds_;
  StorageWait storage_wait_{context_, flags_};
  /// Since when some save has been due with none committed.
  std::optional<Instant> behind_since_;
  /// The ranks whose parts were last missing from an object store.
  std::vector<uint32_t> lagging_ranks_;
  uint64_t committed_at_ = 0;
  uint64_t committed_sequence_ = 0;
};

}  // namespace stoker::checkpoint
