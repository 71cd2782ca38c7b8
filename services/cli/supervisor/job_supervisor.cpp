#include "services/cli/supervisor/job_supervisor.h"

#include <unistd.h>

#include "common/text.h"
#include "services/cli/supervisor/attempt.h"
#include "services/stack/job_history.h"

namespace stoker::cli {
namespace {

constexpr Duration kPublishingInterval = 2s;

WallTime wall_time_of(Instant instant) {
  return std::chrono::system_clock::now() - (std::chrono::steady_clock::now() - instant);
}

/// Keeps the job's record, and publishes it for `stoker jobs` and the metrics.
class Bookkeeper {
 public:
  Bookkeeper(const Home& home, job::JobRecord first) : record(std::move(first)), publisher_(home) {}

  void begin_attempt(Instant began) {
    record.attempts.push_back({.began = wall_time_of(began)});
    publish();
  }

  void note_progress(const AttemptProgress& progress, bool is_hung) {
    job::AttemptRecord& attempt = record.attempts.back();
    attempt.resumed_from = progress.resumed_from;
    attempt.last_step = progress.last_step;
    attempt.standby = progress.all_from_standby;
    attempt.seconds = progress.seconds;
    if (progress.last_beat_at) {
      record.last_step_at = wall_time_of(*progress.last_beat_at);
    }
    // Where this attempt began shows how much of the last one's training was lost.
    if (trained_ && (progress.knows_start || progress.steps > 0)) {
      const auto& [index, then] = *trained_;
      job::TimeSpent& seconds = record.attempts[index].seconds;
      seconds.repeating = seconds_to_repeat(then, progress);
      seconds.training = then.seconds.training - seconds.repeating;
      add_up_loss(index);
    }
    if (record.attempts.size() > 1) {
      add_up_loss(record.attempts.size() - 2);
    }
    if (std::exchange(record.is_hung, is_hung) != is_hung || next_publishing_.expired()) {
      publish();
    }
  }

  void end_attempt(const AttemptOutcome& outcome) {
    const bool was_hung = record.is_hung;
    note_progress(outcome.progress, false);
    job::AttemptRecord& attempt = record.attempts.back();
    attempt.cause = outcome.was_stopped ? job::Cause::kStopped : job::Cause::kFinished;
    attempt.ending = outcome.status.describe();
    seconds_trained_ += outcome.progress.seconds.training + outcome.progress.seconds.saving;
    if (const std::optional<Failure>& failure = outcome.failure) {
      attempt.cause = failure->cause;
      attempt.rank = failure->rank;
      attempt.ending = failure->ending;
      attempt.exception = failure->exception;
      add_up_loss(record.attempts.size() - 1);
    }
    if (was_hung && attempt.cause != job::Cause::kFinished && attempt.cause != job::Cause::kHang) {
      attempt.ending += ", while it hung";
    }
    if (outcome.progress.steps > 0) {
      trained_ = {record.attempts.size() - 1, outcome.progress};
    }
  }

  void publish() {
    next_publishing_ = Deadline::after(kPublishingInterval - 100ms);
    if (const Status published = publisher_.publish(record); !published) {
      say(fmt::format("stoker: {}\n", published.error().message));
    }
  }

  /// How long the attempts that have ended spent in their steps, whether those were kept or lost.
  double seconds_trained() const { return seconds_trained_; }

  job::JobRecord record;

 private:
  void add_up_loss(std::size_t index) {
    job::AttemptRecord& failed = record.attempts[index];
    failed.seconds_lost = failed.seconds.detecting + failed.seconds.repeating;
    if (index + 1 < record.attempts.size()) {
      const job::TimeSpent& next = record.attempts[index + 1].seconds;
      failed.seconds_lost += next.starting + next.restoring + next.compiling;
    }
  }

  JobPublisher publisher_;
  Deadline next_publishing_ = Deadline::never();
  double seconds_trained_ = 0;
  /// The last attempt that took a step and has ended, by its index.
  std::optional<std::pair<std::size_t, AttemptProgress>> trained_;
};

/// Returns a text such as "rank 1 ended with exit status 1 (ValueError: bad batch)".
std::string describe_failure(const Failure& failure) {
  const std::string_view first_line =
      std::string_view(failure.exception).substr(0, failure.exception.find('\n'));
  const bool is_hang = failure.cause == job::Cause::kHang;
  return printable(
      fmt::format("{} ended with {}{}{}",
                  failure.rank && !is_hang ? fmt::format("rank {}", *failure.rank) : "the attempt",
                  is_hang ? "a hang: " : "", failure.ending,
                  first_line.empty() ? "" : fmt::format(" ({})", first_line)));
}

}  // namespace

Result<JobOutcome> supervise(Foreground& foreground, const Home& home, SupervisorOptions options) {
  Environment& environment = *options.command.environment;
  JobProcesses processes(foreground);
  STOKER_TRY(processes.open(environment));
  environment["STOKER_JOB_NAME"] = options.name;
  environment.erase("STOKER_STANDBYS");
  if (options.keeps_standbys && options.restarts > 0) {
    environment["STOKER_STANDBYS"] = "1";
  }
  Bookkeeper books(home, {.id = environment.at("STOKER_RUN_ID"),
                          .name = options.name,
                          .user = ::geteuid(),
                          .pid = ::getpid(),
                          .command = options.command.arguments,
                          .began = std::chrono::system_clock::now()});
  RestartPolicy policy(options.restarts);
  ExitStatus status;
  Instant began = std::chrono::steady_clock::now();
  for (int number = 1;; ++number) {
    environment["STOKER_ATTEMPT"] = std::to_string(number);
    environment["STOKER_SECONDS_TRAINED"] = fmt::format("{:.0f}", books.seconds_trained());
    if (const Status started = processes.start(options.command); !started) {
      if (number == 1) {
        return started.error();
      }
      books.record.gave_up = started.error().message;
      break;
    }
    books.begin_attempt(began);
    const AttemptOutcome outcome =
        Attempt(processes, options.hang_limit, policy,
                {.began = began,
                 .keeps_standbys = options.keeps_standbys && policy.has_restarts_left(),
                 .hangs_folder = home.log_file(Daemon::kCache).parent_path() / "hangs",
                 .label = fmt::format("{:.8}-attempt-{}", books.record.id, number),
                 .on_progress = std::bind_front(&Bookkeeper::note_progress, &books)})
            .run();
    began = std::chrono::steady_clock::now();
    books.end_attempt(outcome);
    status = outcome.status;
    if (!outcome.failure || processes.told_to_stop()) {
      break;
    }
    if (outcome.needs_cold_start) {
      say("stoker: restarting without standbys, from now on; this restart is not counted\n");
      options.keeps_standbys = false;
      environment.erase("STOKER_STANDBYS");
      processes.standbys().dismiss_waiting();
      continue;
    }
    const std::string failure = describe_failure(*outcome.failure);
    if (!outcome.will_restart) {
      if (policy.has_restarts_left()) {
        books.record.gave_up = fmt::format(
            "{} attempts in a row {}", RestartPolicy::kMostStalls,
            outcome.progress.last_step
                ? fmt::format("got no further than step {}", *outcome.progress.last_step)
                : "got no further, and the last finished no step");
      }
      break;
    }
    const Duration delay = policy.note_restart(outcome.progress);
    say(fmt::format("stoker: {}; restart {} of {}{}\n", failure, number, options.restarts,
                    delay > 0s ? " in " + to_string(delay) : ""));
    if (delay > 0s) {
      books.publish();
    }
    if (processes.wait_until([&] { return processes.told_to_stop(); }, Deadline::after(delay))) {
      break;
    }
  }
  books.record.exit_status = status.shell_code();
  books.publish();
  return JobOutcome{std::move(books.record), status};
}

}  // namespace stoker::cli
