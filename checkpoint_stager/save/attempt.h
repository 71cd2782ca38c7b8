#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "checkpoint_stager/save/storage_wait.h"

namespace stoker::checkpoint {

/// One run of a job, as far as its ranks are on this node. It decides when their sealed saves go to
/// storage, and follows each until it is committed or refused. A save is *refused* when it is
/// skipped or fails, and that applies to every rank's part of it.
///
/// Ranks on this node learn of each other's refusals at once, and ranks elsewhere learn through
/// notices in storage. Saves are named by their sequence numbers. Use it only on the loop's thread.
/// Work that is under way keeps it alive after its ranks have gone.
class Attempt : public std::enable_shared_from_this<Attempt> {
 public:
  Attempt(StagerContext& context, WriterOptions options);

  [[nodiscard]] uint32_t world_size() const { return options_.world_size; }
  /// Whether any of its ranks has a session with this stager.
  [[nodiscard]] bool is_live() const { return !present_.empty(); }
  /// Whether every rank of the job has been on this node, so that no other stager takes part.
  [[nodiscard]] bool is_all_here() const { return ever_here_.size() == options_.world_size; }
  /// Adds a rank. Returns false if that rank has a session already.
  bool join(uint32_t rank);
  /// Removes a rank. The saves from `next_sequence` on are refused, since they will lack its part,
  /// and the newest whole save is sent to storage. Ranks on other nodes are told through the
  /// directory of `claim`, unless that is null.
  void leave(uint32_t rank, uint64_t next_sequence, bool has_died,
             const std::shared_ptr<Claim>& claim);

  /// Notes that a rank has been allowed to make a save. The ranks on this node must all skip a save
  /// or all make it, so the first to be admitted, or to skip, decides for the rest.
  void admit(uint64_t sequence) { rounds_[sequence].is_admitted = true; }
  [[nodiscard]] bool is_admitted(uint64_t sequence) const;
  /// Returns why the save was skipped, or null if it was not.
  [[nodiscard]] const Refusal* skipped(uint64_t sequence) const;

  /// Takes in a rank's sealed save. `is_requested` says that the job wants it in storage. A save
  /// with neither a slot nor a stream is one whose part an earlier stager has written, or lost.
  void add(const std::shared_ptr<StagedSave>& save, bool is_requested);
  /// Refuses a save because `rank` will have no part in it. Other nodes are told by a notice at
  /// `where`, if that is known.
  void refuse(uint64_t sequence, uint32_t rank, const Refusal& refusal,
              const std::optional<Destination>& where);

  /// Sends a save to storage, for every rank here, because the job asks for that.
  void request(uint64_t sequence);
  /// Sends a save to storage for a reason of this node's own, such as a lack of slots. Other nodes
  /// may keep their parts in memory, so it may never commit.
  void flush(uint64_t sequence);
  /// Sends a save that has no slot to storage now, or skips it if storage cannot take it.
  void write_through(const std::shared_ptr<StagedSave>& save);
  /// Flushes every save that is only in memory, back to the newest that all ranks have sealed.
  void flush_all();
  /// Has this stager commit each due save that is whole once this node's parts are written, and not
  /// wait for rank 0's stager to do so. The work is in the directory's queue when this returns.
  void take_over_commits();
  /// Notes that the job is going back to an earlier step, so that its saves so far may not rank.
  void note_rewind();
  /// If the attempt is waiting for storage, retries its writes now instead of after the next probe.
  void retry_now();
  /// Offers the view's credentials to the unfinished saves for that directory. Returns false if
  /// there are none.
  bool refresh_stores(const DirectoryView& view);

  /// Returns its saves for that directory that are meant for storage and have not ended, or whose
  /// writes have not. The oldest comes first.
  [[nodiscard]] std::vector<std::shared_ptr<StagedSave>> saves_under_way(
      std::string_view directory_identity) const;
  /// Whether writes are suspended until storage works again.
  [[nodiscard]] bool waits_for_storage() const { return storage_wait_.is_active(); }
  /// The error that last made it wait for storage. Its message is empty if none has.
  [[nodiscard]] const Error& last_storage_error() const { return storage_wait_.cause(); }
  /// Whether it has an unfinished save that is waiting for an object store to come back.
  [[nodiscard]] bool is_in_outage() const;
  /// Returns what is keeping its saves from committing, if that is something that they may wait for
  /// without limit: storage that does not work, or other nodes' parts in an object store.
  [[nodiscard]] std::optional<Error> obstacle() const;
  /// Returns the obstacle, but only once no save has committed for the job's commit timeout.
  [[nodiscard]] std::optional<Error> overdue() const;
  /// Returns the `saved_at` of the newest committed save, or 0.
  [[nodiscard]] uint64_t committed_at() const { return committed_at_; }

 private:
  /// This node's parts of one save.
  struct Round {
    std::vector<std::shared_ptr<StagedSave>> saves;
    bool is_admitted = false;
    bool is_due = false;        ///< It goes to storage from this node.
    bool is_requested = false;  ///< The job has asked for that, so the other nodes' parts go too.
    bool is_polling = false;    ///< A timer will look for the other ranks' parts again.
    Instant written_at;         ///< When the last of this node's parts became durable.
    Instant parts_sought_at;    ///< When this node last looked for the other ranks' parts.
    std::optional<Refusal> refusal;
    std::shared_ptr<RoundFlags> flags = std::make_shared<RoundFlags>();
  };

  void note_rank(uint32_t rank);
  /// Whether `keep_best` may keep that save, as far as this node can tell.
  [[nodiscard]] bool may_be_among_best(uint64_t sequence) const;

  void write(const std::shared_ptr<StagedSave>& save);
  void on_written(const std::shared_ptr<StagedSave>& save, const Status& status, bool had_stream);
  void on_commit_tried(const Destination& destination, uint64_t sequence,
                       const CommitStatus& status);
  /// Decides whether to look for the `missing` ranks' parts again later, or to give the save up.
  void await_others(uint64_t sequence, Round& round,
                    const std::optional<std::vector<uint32_t>>& missing);
  /// Returns why to give up on a written save, if `missing` are the parts that have not come.
  [[nodiscard]] std::optional<Refusal> reason_to_give_up(uint64_t sequence, const Round& round,
                                                         std::span<const uint32_t> missing) const;
  /// Whether a missing part may be late only because its node cannot reach the store.
  [[nodiscard]] bool tolerates_delay(const Round& round) const;
  /// Whether this stager has waited long enough for another to commit the save.
  [[nodiscard]] bool is_time_to_take_over(uint64_t sequence, const Round& round) const;
  /// Tries again to commit a save of which this node has written a part.
  void poll(uint64_t sequence);

  [[nodiscard]] bool has_unfinished_save() const;
  /// Whether a save should stay in memory for another try after this error.
  [[nodiscard]] bool is_retryable(const Destination& destination, const Error& error) const;
  void wait_for_storage(const Destination& destination, const Error& error);
  /// Restarts the writes and commits that were waiting for storage.
  void resume();
  void retry_unreported_failure();

  void commit(StagedSave& save);
  /// Refuses the round's unfinished saves. With `discards_parts`, it removes what they wrote.
  void end_round(Round& round, const Refusal& refusal, bool discards_parts);
  void forget_old_rounds();

  StagerContext& context_;
  const WriterOptions options_;
  const std::shared_ptr<AttemptFlags> flags_ =
      std::make_shared<AttemptFlags>(options_.commit_timeout);
  std::set<uint32_t> present_;  ///< The ranks that have a session now.
  std::set<uint32_t> ever_here_;
  /// For each rank that has left, the first save that it has no part in.
  std::map<uint32_t, uint64_t> departures_;
  bool has_lost_a_rank_ = false;
  std::map<uint64_t, Round> rounds_;
  StorageWait storage_wait_{context_, flags_};
  /// When storage began to fall behind, which is when a save first became due after the last commit
  /// or failure. It is absent if none has.
  std::optional<Instant> behind_since_;
  /// The ranks whose parts were last missing from an object store.
  std::vector<uint32_t> lagging_ranks_;
  uint64_t committed_at_ = 0;
  uint64_t committed_sequence_ = 0;
  int64_t last_written_step_ = 0;
  uint64_t rewound_after_ = 0;  ///< The last save before the job's latest rewind.
};

}  // namespace stoker::checkpoint
