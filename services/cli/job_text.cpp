#include "services/cli/job_text.h"

#include <fmt/format.h>

namespace stoker::cli {

std::string seconds_text(double seconds) {
  if (seconds >= 7200) {
    return fmt::format("{:.1f} h", seconds / 3600);
  }
  return seconds >= 120 ? fmt::format("{:.1f} min", seconds / 60)
                        : fmt::format("{:.1f} s", seconds);
}

std::string cause_text(const job::AttemptRecord& attempt) {
  const job::Cause cause = attempt.cause.value_or(job::Cause::kFinished);
  std::string text(cause == job::Cause::kOutOfMemory ? "out of memory"
                   : cause == job::Cause::kExit      ? "error exit"
                                                     : name_of(cause));
  if (attempt.rank) {
    text += fmt::format(" in rank {}", *attempt.rank);
  }
  if (attempt.last_step) {
    text += fmt::format(" after step {}", *attempt.last_step);
  }
  return text;
}

std::string goodput_text(const job::AttemptTotals& totals) {
  const std::optional<double> goodput = totals.goodput();
  if (!goodput) {
    return "";
  }
  return fmt::format("goodput {:.1f}%: {} of training in {}", 100 * *goodput,
                     seconds_text(totals.seconds.training), seconds_text(totals.seconds.total()));
}

std::string parts_text(const job::TimeSpent& seconds) {
  std::vector<std::string> parts;
  for (const job::TimePart& part : job::kTimeParts) {
    if (seconds.*part.seconds >= kShortestSeconds) {
      parts.push_back(fmt::format("{} {}", part.name, seconds_text(seconds.*part.seconds)));
    }
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string earlier_attempts_text(const job::AttemptTotals& earlier) {
  std::vector<std::string> causes;
  for (std::size_t cause = 0; cause < earlier.by_cause.size(); ++cause) {
    if (const std::uint64_t count = earlier.by_cause.at(cause); count > 0) {
      causes.push_back(fmt::format("{} {}", count, job::kCauseNames.at(cause)));
    }
  }
  return fmt::format("{} earlier attempt{} ({}) lost {}", earlier.attempts,
                     earlier.attempts == 1 ? "" : "s", fmt::join(causes, ", "),
                     seconds_text(earlier.seconds_lost));
}

}  // namespace stoker::cli
