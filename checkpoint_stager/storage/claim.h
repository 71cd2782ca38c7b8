#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "checkpoint_stager/sharing/stored_part.h"
#include "checkpoint_stager/storage/held_lease.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "services/contracts/checkpoint/writer_options.h"

namespace stoker::checkpoint {

/// What a job knows of its directory, which decides whether it may save there.
struct ClaimTerms {
  /// If given, the directory must still have this id.
  std::string directory_id = {};
  /// The time of the newest save or rewind that the job has seen. The claim fails if another job
  /// has made a later one. If this is absent, the job has not looked, and the claim sets it from
  /// what it finds.
  std::optional<uint64_t> seen_until = {};
  /// For a job that has not looked, its first step. The claim fails unless that is higher than
  /// every step in the directory.
  std::optional<int64_t> first_step = {};
  /// If given, an attempt that has gone, and whose last steps the job has seen in this stager's
  /// memory. The claim does not wait for their writes, which are ahead of the job's own in the
  /// directory's queue. That attempt stays the owner until `take_over`, or the job's first write.
  std::string predecessor = {};
};

/// One rank's right to change a directory of steps. Thread-safe.
///
/// Two files make an attempt the one writer. Its *lease* keeps rivals out for as long as it is
/// renewed. The *owner* file names the attempt that last got in, and is read before every write,
/// commit and prune, so a job whose lease lapsed finds out before it changes anything. Neither
/// needs locks from the file system.
class Claim {
 public:
  /// Why this stager has the claim.
  enum class Holder : uint8_t {
    kRank,       ///< The rank has a session with this stager.
    kSuccessor,  ///< An earlier stager left its saves, and this one claims anew to write them.
    kPeer,       ///< This stager holds replicas, and writes only while the job is the owner.
  };

  /// Touches no storage. The claim's lease lapses unless something calls `update_lease` regularly.
  Claim(std::shared_ptr<StepStore> store, WriterOptions writer, ClaimTerms terms, Holder holder,
        Duration lease_time);

  // These block, and may wait for a dead job's lease to lapse.

  /// Takes the directory. Fails with `AlreadyExists` if a live job has it, or if it holds a save or
  /// a rewind that this job has not seen. Fails with `NotFound` if it has been deleted or replaced.
  Status acquire();
  /// These check that the job still has the directory, before a write and before a commit or a
  /// removal. They fail as `acquire` does. If a rival has come and gone without saving, they take
  /// the directory back.
  Status check_may_write() { return check(false); }
  Status check_may_commit() { return check(true); }
  /// Becomes the owner, once the predecessor's writes have ended. If that fails, the claim counts
  /// as lost, so that the job's next save claims again and hears why.
  void take_over();
  /// Records in the directory that a stored step is now the newest. Returns the time given to the
  /// rewind, which is at least `not_before`.
  Result<uint64_t> rewind(int64_t step, uint64_t not_before);
  /// Commits the steps whose parts are all durable. It holds a lease while it does so, but does not
  /// become the owner. It fails with `AlreadyExists` if a job is saving there.
  Status finish_commits();
  /// Writes, renews or removes the lease, as the rank and its writes require.
  Status update_lease();

  // The rest do not block.

  /// Notes that the rank has gone. From now on a lease is held only while its writes are under way.
  void release() { has_rank_ = false; }
  /// These bracket a write from when it is queued until its commit has been tried.
  void begin_write() { ++writes_; }
  void end_write() { --writes_; }
  [[nodiscard]] bool has_rank() const { return has_rank_; }
  /// Whether a lease is held or should be, so that `update_lease` has something to do.
  [[nodiscard]] bool needs_lease_updates() const;

  [[nodiscard]] StepStore& store() const { return *store_; }
  [[nodiscard]] const WriterOptions& writer() const { return writer_; }
  /// What the rank's writes under this claim have left for the next to share.
  [[nodiscard]] PartHistory& history() { return history_; }
  [[nodiscard]] Duration lease_time() const { return lease_time_; }
  /// Returns the terms, with the id and the time filled in once `acquire` has found them. During an
  /// outage they may still be missing.
  [[nodiscard]] ClaimTerms terms() const;
  /// Returns which steps the job keeps, and which it may prune.
  [[nodiscard]] Retention retention() const;
  /// Whether the directory has been acquired. If not, the next check tries to acquire it.
  [[nodiscard]] bool is_granted() const { return is_granted_; }
  /// Whether the last check found that the directory was gone, or belonged to another job.
  [[nodiscard]] bool is_lost() const { return is_lost_; }
  /// Whether the directory holds a save or a rewind that this job has not seen. Waiting for the
  /// other job to leave is then of no use.
  [[nodiscard]] bool is_superseded() const { return is_superseded_; }
  /// Records what a later claim of the same job has found.
  void mark_superseded() { is_superseded_ = true; }

  /// What `acquire` found that the job should know.
  struct Findings {
    std::string warning;
    /// The `key_hash` of the tensors with NaNs in the step that a restore would take, if any.
    std::optional<std::vector<uint32_t>> nan_keys;
    /// The time of the newest save or rewind that another attempt has made.
    uint64_t latest_of_others = 0;
  };
  [[nodiscard]] Findings findings() const;

 private:
  /// Whether the caller may be holding up the directory's work queue.
  enum class Caller : uint8_t { kAlone, kInQueue };

  Status check(bool is_commit);
  Status check_id();
  /// If `speaks_for_job`, it takes the lease, and becomes the owner unless `spared_owner` is that.
  Status take_directory(bool speaks_for_job, Caller caller, std::string_view spared_owner = {});
  Status wait_for_rivals(bool takes_lease, Caller caller);
  /// Lists as little of the directory as `check_steps` needs.
  Result<Listing> list_for_terms(bool speaks_for_job, std::string_view owner) const;
  /// Fails if the listing breaks the terms, and otherwise fills in the terms and the findings.
  Status check_steps(const Listing& listing);
  /// Updates `is_lost_` if the outcome says who has the directory, and returns the outcome.
  Status track_loss(Status outcome);
  [[nodiscard]] HeldLease::Purpose lease_purpose() const;

  const std::shared_ptr<StepStore> store_;
  const WriterOptions writer_;
  const Holder holder_;
  const Duration lease_time_;
  HeldLease lease_;
  PartHistory history_;

  std::atomic<bool> has_rank_;
  std::atomic<int> writes_ = 0;
  std::atomic<bool> is_contending_ = false;  ///< It holds a lease in order to get in.
  std::atomic<bool> is_granted_;
  std::atomic<bool> is_lost_ = false;
  std::atomic<bool> is_superseded_ = false;

  std::mutex taking_;         ///< Held for the whole of `take_directory`.
  mutable std::mutex mutex_;  ///< Guards the members below.
  ClaimTerms terms_;
  std::string owner_when_granted_;
  Findings findings_;
};

}  // namespace stoker::checkpoint
