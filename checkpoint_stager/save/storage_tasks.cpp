#include "checkpoint_stager/save/storage_tasks.h"

#include "checkpoint_stager/retry_on_exhaustion.h"
#include "checkpoint_stager/storage/cleanup.h"
#include "checkpoint_stager/storage/notices.h"
#include "common/catching.h"
#include "services/contracts/checkpoint/settled_steps.h"
#include "services/host/log.h"
#include "services/host/trace.h"

namespace stoker::checkpoint {
namespace {

Error store_is_away() { return {Code::kOutage, "the store is away"}; }

/// Tries to commit a save on behalf of one rank, and then removes what the commit has made
/// unnecessary. It runs on a queue's thread.
struct CommitTask {
  StagerContext& context;
  Destination destination;
  PartName part;
  std::shared_ptr<AttemptFlags> flags;
  std::shared_ptr<RoundFlags> round;
  std::function<void(const CommitStatus&)> report;
  CommitTurn::Terms turn{context.lease_time, flags->commit_timeout};

  /// Every step of a commit is safe to repeat, so it starts again if it runs out of memory.
  void run(bool may_commit) const {
    const std::scoped_lock lock(flags->committing);
    const CommitRole role{
        .looks_for_parts =
            round->writes == 0 && (round->takes_over.exchange(false) || flags->has_first_rank),
        .may_commit = may_commit,
        .turn = flags->is_all_here ? std::nullopt : std::optional(turn),
        .describer = &flags->describer};
    retry_on_exhaustion([&] { commit_and_tidy(role); });
  }

  void commit_and_tidy(const CommitRole& role) const {
    const trace::Span span("commit");
    const CommitStatus status = attempt_commit(role);
    const std::shared_ptr<Claim> claim = destination.claim();
    const bool tidies_directory = status.state == CommitStatus::State::kCommittedNow && claim;
    if (status.state == CommitStatus::State::kSuperseded) {
      destination.store().discard_part(destination.path(), part);
    }
    if (status.state == CommitStatus::State::kCommittedNow) {
      clean(
          [&] { return remove_replaced(destination, part.save, status.replaced, flags->is_live); });
    }
    // A later save of a lower step unsettles that step as it commits, which this must not undo. One
    // that is queued from now on cannot commit before this task has ended.
    const bool may_settle = tidies_directory && flags->last_step_back <= part.save.sequence;
    std::optional<Listing> listing;
    if (tidies_directory && claim->writer().keep != 0) {
      clean([&]() -> Status {
        STOKER_ASSIGN(listing, prune(*claim));
        return {};
      });
    }
    if (tidies_directory && flags->is_live && !flags->has_swept.exchange(true)) {
      clean([&] { return remove_incomplete(*claim); });
    }
    retry_on_exhaustion([&] { context.loop.post([report = report, status] { report(status); }); });
    if (tidies_directory) {
      run_or_report([&] { clean([&] { return destination.store().empty_trash(); }); });
    }
    // A job that prunes nothing has no listing at hand, and makes one only now and then.
    if (may_settle && (listing || flags->commits++ % kRecentSteps == 0)) {
      run_or_report([&] { (void)settle(*claim, std::move(listing)); });
    }
    if (tidies_directory && flags->is_live) {
      run_or_report([&] {
        remove_stale_notices(destination.store().files(), destination.notice_folder(), part.save);
      });
    }
  }

  [[nodiscard]] CommitStatus attempt_commit(const CommitRole& role) const {
    const Result<CommitStatus> tried = catching([&]() -> Result<CommitStatus> {
      if (flags->is_store_away) {
        return store_is_away();
      }
      return try_commit(destination, part, role);
    });
    CommitStatus status =
        tried ? *tried
              : CommitStatus{.state = CommitStatus::State::kUncertain, .refusal = {tried.error()}};
    // A refusal may come from another node's notice, and that node's outage need not be this one's.
    if (status.state != CommitStatus::State::kRefused &&
        status.refusal.error.code == Code::kOutage) {
      flags->is_store_away = true;
    }
    return status;
  }

  void clean(const std::function<Status()>& removal) const {
    if (const Status done = catching(removal); !done && done.error().code != Code::kNotFound) {
      log::warning("cannot remove old checkpoints: {}", done.error().message);
      context.metrics.cleanup_errors.Increment();
    }
  }
};

Status write_own_part(const CommitTask& task, const PartSource& source, bool may_share) {
  STOKER_ASSIGN(const WriteTotals totals,
                write_part(task.destination, task.part, source, may_share));
  if (const auto* stream = std::get_if<std::shared_ptr<PartStream>>(&source)) {
    (*stream)->acknowledge();
  }
  StagerMetrics& metrics = task.context.metrics;
  metrics.written_bytes.Increment(static_cast<double>(totals.written.count));
  metrics.shared_bytes.Increment(static_cast<double>(totals.shared.count));
  metrics.damaged_steps.Increment(static_cast<double>(totals.damaged_steps));
  return {};
}

/// Updates the lease at once if the rank has gone, so that a restart waits for exactly as long as
/// the write takes. While the rank is there, the timer of `keep_lease` is enough.
void update_lease_of_departed(const std::shared_ptr<Claim>& claim) {
  if (claim && !claim->has_rank()) {
    (void)claim->update_lease();
  }
}

void renew_later(StagerContext& context, const std::weak_ptr<Claim>& weak, Duration period) {
  context.loop.after(period, [&context, weak, period] {
    const std::shared_ptr<Claim> claim = weak.lock();
    if (claim && claim->needs_lease_updates()) {
      // It has a queue of its own, so that a long write cannot make the lease lapse.
      context.queues.submit(QueueName::unique(), [&context, claim, weak, period] {
        (void)catching([&] { return claim->update_lease(); });
        retry_on_exhaustion([&] {
          context.loop.post([&context, weak, period] { renew_later(context, weak, period); });
        });
      });
    } else if (claim) {
      renew_later(context, weak, period);
    }
  });
}

}  // namespace

void queue_write(StagerContext& context, StagedSave& save, TaskFlags flags, WriteReports reports) {
  const CommitTask task{context,
                        save.destination,
                        save.part(),
                        std::move(flags.attempt),
                        std::move(flags.round),
                        std::move(reports.on_commit_tried)};
  ++task.round->writes;
  const std::shared_ptr<Claim> claim = save.destination.claim();
  if (claim) {
    claim->begin_write();
  }
  using enum CommitStatus::State;
  const bool is_streamed_file =
      save.has_stream() && save.destination.as<FileDestination>() != nullptr;
  auto write = [task, claim, source = save.start_write(), request = save.sealed_by,
                may_share = context.shares_unchanged,
                on_written = std::move(reports.on_written)]() mutable {
    std::optional<trace::Span> span;
    retry_on_exhaustion([&] { span.emplace("write", request, task.destination.path().native()); });
    const Status written = catching([&]() -> Status {
      if (task.flags->is_store_away) {
        return store_is_away();
      }
      update_lease_of_departed(claim);
      return source ? write_own_part(task, *source, may_share) : Status();
    });
    source.reset();
    --task.round->writes;
    if (!written && written.error().code == Code::kOutage) {
      task.flags->is_store_away = true;
    }
    retry_on_exhaustion(
        [&] { task.context.loop.post([on_written, written] { on_written(written); }); });
    if (written && task.destination.as<FileDestination>() != nullptr) {
      retry_on_exhaustion(
          [&] { task.context.loop.post([report = task.report] { report({kCommittedNow}); }); });
    } else if (written) {
      task.run(true);
    }
    if (claim) {
      claim->end_write();
    }
    if (!task.flags->is_store_away) {
      update_lease_of_departed(claim);
    }
  };
  if (!is_streamed_file) {
    context.queues.submit(save.destination.store().queue(), std::move(write),
                          TaskOwner{save.info.attempt, save.rank});
    return;
  }
  // A stream goes at its trainer's pace, and that may be suspended. So it waits its turn in the
  // directory's queue, and then moves to a queue of its own, where it holds up nobody.
  context.queues.submit(save.destination.store().queue(),
                        [&context, write = std::move(write),
                         own = QueueName{save.destination.path(), QueueName::unique().identity}] {
                          retry_on_exhaustion([&] { context.queues.submit(own, write); });
                        });
}

void queue_commit(StagerContext& context, const StagedSave& save, bool may_commit, TaskFlags flags,
                  std::function<void(const CommitStatus&)> report) {
  const CommitTask task{context,
                        save.destination,
                        save.part(),
                        std::move(flags.attempt),
                        std::move(flags.round),
                        std::move(report)};
  // If the job has gone, a restart elsewhere must wait for this as it would for a write.
  const std::shared_ptr<Claim> leased = task.round->takes_over ? save.destination.claim() : nullptr;
  if (leased) {
    leased->begin_write();
  }
  const auto commit = [task, may_commit, leased] {
    task.run(may_commit);
    if (leased) {
      leased->end_write();
    }
    if (!task.flags->is_store_away) {
      update_lease_of_departed(leased);
    }
  };
  context.queues.submit(save.destination.store().queue(), commit,
                        TaskOwner{save.info.attempt, save.rank});
}

void keep_lease(StagerContext& context, const std::shared_ptr<Claim>& claim) {
  renew_later(context, claim, claim->lease_time() / 4);
}

void release_claim(StagerContext& context, const std::shared_ptr<Claim>& claim) {
  claim->release();
  if (claim->needs_lease_updates()) {
    const auto update = [claim] { (void)claim->update_lease(); };
    context.queues.submit(QueueName::unique(), update);
    // Update it in the directory's queue too, so that whoever waits for that queue finds the lease
    // gone. The first update is there because this one may be behind a long write.
    context.queues.submit(claim->store().queue(), update);
  }
}

}  // namespace stoker::checkpoint
