#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "checkpoint_stager/storage/held_lease.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "services/contracts/checkpoint/writer_options.h"

namespace stoker::checkpoint {

/// What a job knows of its directory, which decides whether it may save there.
struct ClaimTerms {
  /// If given, the directory must still have this id.
  std::string directory_id = {};
  /// The time of the newest change that the job has seen. If it has not looked, it sees the
  /// directory as the claim finds it.
  std::optional<uint64_t> seen_until = {};
  /// For a job that has not looked: a step that must be above all that are there.
  std::optional<int64_t> first_step = {};
};

/// One rank's right to change a directory of steps. Thread-safe.
///
/// Two files make an attempt the one writer. Its *lease* keeps rivals out for as long as it is
/// renewed. The *owner* file names the attempt that last got in, and is read before every write,
/// commit and prune, so a job whose lease lapsed finds out before it changes anything. Neither
/// needs locks from the file system.
class Claim {
 public:
  enum class Holder : uint8_t {
    kRank,       ///< The rank has a session with this stager.
    kSuccessor,  ///< An earlier stager left its saves, and this one claims anew to write them.
    kPeer,       ///< This stager holds replicas, and writes only while the job is the owner.
  };

  /// Touches no storage. It keeps a lease only while something calls `update_lease` regularly.
  Claim(std::shared_ptr<StepStore> store, WriterOptions writer, ClaimTerms terms, Holder holder,
        Duration lease_time);

  // These block, and may wait for a dead job's lease to lapse.

  /// Takes the directory. `AlreadyExists` if a live job has it, or if it holds a step that this job
  /// has not seen. `NotFound` if it has been deleted or replaced.
  Status acquire();
  /// Each of these fails as `acquire` does unless the job may still do that. A job whose rival has
  /// come and gone without saving takes the directory back.
  Status check_may_write() { return check(false); }
  Status check_may_commit() { return check(true); }
  /// Makes a stored step the newest for good, and returns the time that this counts as.
  Result<uint64_t> rewind(int64_t step, uint64_t not_before);
  /// Commits the steps whose parts are all durable, under a lease of a moment, without becoming the
  /// owner. It fails as `acquire` does if a job is saving there.
  Status finish_commits();
  /// Shows, renews or removes the lease, as the rank and its writes need.
  Status update_lease();

  // The rest do not block.

  /// The rank has gone. From now on a lease is shown only while its writes are under way.
  void release() { has_rank_ = false; }
  /// These bracket a write from when it is queued until its commit has been tried.
  void begin_write() { ++writes_; }
  void end_write() { --writes_; }
  [[nodiscard]] bool has_rank() const { return has_rank_; }
  [[nodiscard]] bool needs_lease_updates() const;

  [[nodiscard]] StepStore& store() const { return *store_; }
  [[nodiscard]] const WriterOptions& writer() const { return writer_; }
  [[nodiscard]] Duration lease_time() const { return lease_time_; }
  /// With what the claim has found out. Until an outage ends, that may be nothing.
  [[nodiscard]] ClaimTerms terms() const;
  [[nodiscard]] Retention retention() const;
  [[nodiscard]] bool is_granted() const { return is_granted_; }
  /// The last check found the directory gone or in other hands.
  [[nodiscard]] bool is_lost() const { return is_lost_; }
  /// Another job has saved there since, so waiting for it to leave is of no use.
  [[nodiscard]] bool is_superseded() const { return is_superseded_; }

  /// What `acquire` found that the job should know.
  struct Findings {
    std::string warning;
    /// The `key_hash` of the tensors with NaNs in the step that a restore would take, if any.
    std::optional<std::vector<uint32_t>> nan_keys;
  };
  [[nodiscard]] Findings findings() const;

 private:
  Status check(bool is_commit);
  Status check_id();
  Status take_directory(bool becomes_owner);
  Status wait_for_rivals(bool takes_lease);
  Status check_steps(const Listing& listing);
  Status track_loss(Status outcome);
  [[nodiscard]] HeldLease::Purpose lease_purpose() const;

  const std::shared_ptr<StepStore> store_;
  const WriterOptions writer_;
  const Holder holder_;
  const Duration lease_time_;
  HeldLease lease_;

  std::atomic<bool> has_rank_;
  std::atomic<int> writes_ = 0;
  std::atomic<bool> is_contending_ = false;
  std::atomic<bool> is_granted_;
  std::atomic<bool> is_lost_ = false;
  std::atomic<bool> is_superseded_ = false;

  std::mutex taking_;  ///< Held for the whole of `take_directory`.
  mutable std::mutex mutex_;
  ClaimTerms terms_;
  std::string owner_when_granted_;
  Findings findings_;
};

}  // namespace stoker::checkpoint
