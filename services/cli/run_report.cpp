#include "services/cli/run_report.h"

#include <map>

#include "common/text.h"
#include "services/cli/job_text.h"
#include "services/cli/json.h"
#include "services/contracts/job/job_json.h"
#include "services/contracts/job/stored_job.h"

namespace stoker::cli {
namespace {

constexpr std::size_t kMostAttemptsPrinted = 10;

struct Totals {
  /// These count lookups by their result, such as "hit" or "built".
  std::map<std::string, int> graphs;
  std::map<std::string, int> kernels;
  double saved_seconds = 0;
  double queue_wait_seconds = 0;
  int greatest_depth = 0;

  int graph_errors() { return graphs["error"] + graphs["timeout"]; }
};

Totals add_up(std::istream& log) {
  Totals totals;
  for (std::string line; std::getline(log, line);) {
    // A process that was killed may have left half a line.
    const Json event = Json::parse(line, nullptr, false);
    if (event.is_object()) {
      const std::string kind = event.value("kind", "");
      const bool kernel = kind == "cxx" || kind == "triton";
      ++(kernel ? totals.kernels : totals.graphs)[event.value("result", "")];
      totals.saved_seconds += event.value("saved_seconds", 0.0);
      totals.queue_wait_seconds += event.value("queue_wait_seconds", 0.0);
      totals.greatest_depth = std::max(totals.greatest_depth, event.value("queue_depth", 0));
    }
  }
  return totals;
}

std::string if_any(int count, std::string_view what) {
  return count == 0 ? "" : fmt::format(", {} {}", count, what);
}

std::string compile_lines(Totals& totals) {
  auto& [graphs, kernels, saved, waited, depth] = totals;
  if (graphs.empty() && kernels.empty()) {
    return "stoker: nothing was compiled\n";
  }
  return fmt::format(
      "stoker: graphs: {} hits, {} misses{}\n"
      "stoker: kernels: {} hits, {} built{}{}{}\n"
      "stoker: queue: {:.1f} s of waiting in all, greatest depth {}\n"
      "stoker: compile time saved: {:.1f} s\n",
      graphs["hit"], graphs["miss"], if_any(totals.graph_errors(), "cache errors"), kernels["hit"],
      kernels["built"], if_any(kernels["local"], "built locally (see `stoker status`)"),
      if_any(kernels["passed"], "not cacheable"), if_any(kernels["failed"], "failed"), waited,
      depth, saved);
}

std::string goodput_lines(const job::AttemptTotals& totals) {
  if (!totals.goodput()) {
    return "";
  }
  job::TimeSpent rest = totals.seconds;
  rest.training = 0;
  const std::string overhead = parts_text(rest);
  return fmt::format("stoker: {}\n{}", goodput_text(totals),
                     overhead.empty() ? "" : fmt::format("stoker: the rest: {}\n", overhead));
}

std::string failure_lines(std::span<const job::AttemptRecord> attempts) {
  // A command that never stepped and was not restarted has said all that there is to say.
  if (attempts.size() == 1 && !attempts[0].last_step && attempts[0].exception.empty() &&
      attempts[0].cause == job::Cause::kExit) {
    return "";
  }
  std::string lines;
  const std::size_t first = attempts.size() - std::min(attempts.size(), kMostAttemptsPrinted);
  if (first > 0) {
    job::AttemptTotals earlier;
    earlier.add(attempts.first(first));
    lines = fmt::format("stoker: {}\n", earlier_attempts_text(earlier));
  }
  for (std::size_t index = first; index < attempts.size(); ++index) {
    if (const auto& attempt = attempts[index]; attempt.cause && job::is_failure(*attempt.cause)) {
      const std::string& detail = attempt.exception.empty() ? attempt.ending : attempt.exception;
      lines += fmt::format("stoker: attempt {} lost {}: {}{}{}\n", index + 1,
                           seconds_text(attempt.seconds_lost), cause_text(attempt),
                           detail.empty() ? "" : ": ", printable(detail));
    }
  }
  return lines;
}

}  // namespace

std::string report_run(std::istream& log, const job::JobRecord& job, bool as_json) {
  Totals compiled = add_up(log);
  job::AttemptTotals totals;
  totals.add(job.attempts);
  if (!as_json) {
    return goodput_lines(totals) + failure_lines(job.attempts) + compile_lines(compiled);
  }
  Json attempts = Json::array();
  for (const job::AttemptRecord& attempt :
       std::span(job.attempts).last(std::min(job.attempts.size(), job::kMostAttemptsKept))) {
    attempts.push_back(job::json_of(attempt));
  }
  auto& [graphs, kernels, saved, waited, depth] = compiled;
  return job::json_line(
      {{"goodput", job::value_or_null(totals.goodput())},
       {"attempts", attempts},
       {"graphs",
        {{"hits", graphs["hit"]}, {"misses", graphs["miss"]}, {"errors", compiled.graph_errors()}}},
       {"kernels",
        {{"hits", kernels["hit"]},
         {"built", kernels["built"]},
         {"built_locally", kernels["local"]},
         {"not_cacheable", kernels["passed"]},
         {"failed", kernels["failed"]}}},
       {"queue_wait_seconds", waited},
       {"queue_depth_max", depth},
       {"saved_seconds", saved},
       {"restarts", totals.restarts()}});
}

}  // namespace stoker::cli
