#pragma once

#include <optional>

#include "services/cli/supervisor/failure.h"
#include "services/cli/supervisor/job_processes.h"
#include "services/cli/supervisor/node_link.h"
#include "services/cli/supervisor/signs_of_life.h"

namespace stoker::cli {

/// How long a job may be quiet before it is taken to hang. It lasts through all the attempts.
class HangLimit {
 public:
  enum class Mode : std::uint8_t {
    kOff,
    kAuto,   ///< Every sign of life counts, and the limit grows with the job's longest pause.
    kFixed,  ///< Only steps and heartbeats count.
  };

  /// `least` is the limit itself in the fixed mode, and its floor in the automatic one.
  HangLimit(Mode mode, Duration least) : mode_(mode), least_(least) {}

  Mode mode() const { return mode_; }
  Duration least() const { return least_; }
  Duration current() const;
  /// Notes a quiet time from which the job went on by itself.
  void note_pause(Duration pause) { longest_pause_ = std::max(longest_pause_, pause); }
  /// Notes a hang. A second at one step may well be work that shows no sign, so that doubles the
  /// limit.
  void note_hang(std::optional<std::int64_t> step);

 private:
  Mode mode_;
  Duration least_;
  Duration longest_pause_{};
  double factor_ = 1;
  std::optional<std::optional<std::int64_t>> last_hang_;
};

/// Watches one attempt for a hang, together with the supervisors of the job's other nodes.
class HangWatch {
 public:
  /// Both must outlive this.
  HangWatch(JobProcesses& processes, HangLimit& limit) : processes_(processes), limit_(limit) {}

  /// Takes a look at the job. Call it about once a second.
  void look();

  /// Whether the job has been quiet for the limit, or another node says so and this one agrees.
  bool is_hung() const;
  /// Returns another node's crash, once this node's ranks are only waiting for that node.
  std::optional<Failure> crash_elsewhere() const;
  /// Whether every rank of the job is watched, here or on another node. If not, the quiet ranks may
  /// only be waiting for a busy one.
  bool sees_all_ranks() const;
  Instant last_sign_at() const { return looked_at_ - quiet_; }
  Duration quiet() const { return quiet_; }

  /// Returns this node's live ranks, and how many the whole job has.
  std::vector<Member*> ranks() const;
  int world_size() const;
  bool was_waiting(const Member& rank) const { return signs_.was_waiting(rank.pid); }
  /// It is null unless the job has ranks elsewhere.
  NodeLink* other_nodes() { return link_ ? &*link_ : nullptr; }

 private:
  void link_nodes();
  int watched_ranks() const;
  void note_sign(Duration age);

  JobProcesses& processes_;
  HangLimit& limit_;
  SignsOfLife signs_;
  std::optional<NodeLink> link_;
  std::string linked_store_;
  std::int64_t signs_elsewhere_ = 0;

  /// Whether a process that still lives has taken a step, before which nothing is a hang.
  bool has_begun_ = false;
  Instant looked_at_ = std::chrono::steady_clock::now();
  Instant last_beat_{};
  Duration quiet_{};
};

}  // namespace stoker::cli
