#include "services/cli/job_views.h"

#include <fmt/chrono.h>

#include <cmath>
#include <map>

#include "common/text.h"
#include "services/cli/job_text.h"
#include "services/contracts/job/job_json.h"
#include "services/stack/user.h"

namespace stoker::cli {
namespace {

constexpr std::size_t kShortId = 8;
constexpr int kBarWidth = 60;
/// The mark of each of `job::kTimeParts` in a bar.
constexpr std::string_view kMarks = "src=wxd";
static_assert(kMarks.size() == job::kTimeParts.size());

/// A name service may be slow, so each user is looked up once.
const std::string& owner_of(const job::StoredJob& stored) {
  static std::map<uid_t, std::string> names;
  const auto [entry, is_new] = names.try_emplace(stored.record.user);
  if (is_new) {
    entry->second = user_name(stored.record.user);
  }
  return entry->second;
}

std::string local_time(WallTime time) {
  return fmt::format("{:%Y-%m-%d %H:%M:%S}",
                     fmt::localtime(std::chrono::system_clock::to_time_t(time)));
}

std::string time_since(WallTime time) {
  return seconds_text(std::max(0.0, to_seconds(SystemClock().wall() - time))) + " ago";
}

/// Gives the last step, and for a live job how long ago that was, which shows if it is advancing.
std::string step_text(const job::StoredJob& stored) {
  const std::optional<std::int64_t> step = stored.totals().last_step;
  if (!step) {
    return "-";
  }
  return stored.is_live && stored.record.last_step_at
             ? fmt::format("{}, {}", *step, time_since(*stored.record.last_step_at))
             : std::to_string(*step);
}

using Cells = std::vector<std::string>;

/// Returns a line for each row, with the cells aligned.
std::vector<std::string> in_columns(const std::vector<Cells>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Cells& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::vector<std::string> lines;
  for (const Cells& row : rows) {
    std::string& line = lines.emplace_back();
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      line += fmt::format("{:<{}}  ", row[column], widths[column]);
    }
    line += row.back();
  }
  return lines;
}

/// Returns a heading and a row for each job, with the columns that every listing has.
std::vector<Cells> rows_of(std::span<const job::StoredJob> jobs) {
  std::vector<Cells> rows{{"ID", "NAME", "USER", "STATE", "STEP", "GOODPUT", "RESTARTS"}};
  for (const job::StoredJob& stored : jobs) {
    const job::AttemptTotals totals = stored.totals();
    const std::optional<double> goodput = totals.goodput();
    rows.push_back({short_id(stored.record.id), printable(stored.record.name),
                    printable(owner_of(stored)), std::string(name_of(stored.state())),
                    step_text(stored), goodput ? fmt::format("{:.1f}%", 100 * *goodput) : "-",
                    std::to_string(totals.restarts())});
  }
  return rows;
}

/// Draws the parts to a scale on which `longest` seconds fill `kBarWidth` columns. Each part that
/// the text names gets at least one, so that a short failure shows in a long run.
std::string bar_of(const job::TimeSpent& seconds, double longest) {
  std::string bar;
  for (std::size_t index = 0; index < kMarks.size(); ++index) {
    if (const double part = seconds.*job::kTimeParts.at(index).seconds; part >= kShortestSeconds) {
      bar.append(static_cast<std::size_t>(std::max(1.0, std::round(kBarWidth * part / longest))),
                 kMarks[index]);
    }
  }
  return bar;
}

std::string attempt_lines(const job::AttemptRecord& attempt, std::uint64_t number, double longest,
                          job::JobState state) {
  std::string lines = fmt::format(
      "attempt {}: {} from {}{}{}\n  |{}|\n", number, seconds_text(attempt.seconds.total()),
      local_time(attempt.began), attempt.standby ? ", on a standby" : "",
      attempt.resumed_from ? fmt::format(", resumed from step {}", *attempt.resumed_from) : "",
      bar_of(attempt.seconds, longest));
  if (const std::string parts = parts_text(attempt.seconds); !parts.empty()) {
    lines += fmt::format("  {}\n", parts);
  }
  if (!attempt.cause) {
    return lines +
           fmt::format("  {}{}\n",
                       state == job::JobState::kKilled ? "last seen running" : name_of(state),
                       attempt.last_step ? fmt::format(" after step {}", *attempt.last_step) : "");
  }
  lines += "  " + cause_text(attempt);
  if (*attempt.cause != job::Cause::kFinished && !attempt.ending.empty()) {
    lines += ": " + printable(attempt.ending);
  }
  if (job::is_failure(*attempt.cause)) {
    lines += "; lost " + seconds_text(attempt.seconds_lost);
  }
  return lines + (attempt.exception.empty() ? "" : "\n  " + printable(attempt.exception)) + "\n";
}

std::string summary_lines(const job::StoredJob& stored) {
  const job::JobRecord& record = stored.record;
  const job::AttemptTotals totals = stored.totals();
  std::string lines =
      fmt::format("job {} ({}) of {}: {}", printable(record.name), printable(record.id),
                  printable(owner_of(stored)), name_of(stored.state()));
  if (record.exit_status) {
    lines += fmt::format(", with exit status {}\n", *record.exit_status);
  } else if (stored.is_live) {
    lines += fmt::format(", under process {}\n", record.pid);
  } else {
    lines += fmt::format("; its `stoker run` was last seen at {}\n", local_time(stored.updated_at));
  }
  if (stored.has_private_text) {
    lines += printable(fmt::format("command: {}", fmt::join(record.command, " "))) + "\n";
  }
  if (!record.gave_up.empty()) {
    lines += fmt::format("gave up: {}\n", printable(record.gave_up));
  }
  if (stored.is_live && totals.last_step) {
    lines += fmt::format("last step: {}\n", step_text(stored));
  }
  if (totals.goodput()) {
    lines += goodput_text(totals) + "\n";
  }
  if (const std::uint64_t failures = totals.failures(); failures > 0) {
    lines += fmt::format("{} failure{} lost {}\n", failures, failures == 1 ? "" : "s",
                         seconds_text(totals.seconds_lost));
  }
  return lines;
}

}  // namespace

std::string short_id(std::string_view id) { return printable(id.substr(0, kShortId)); }

std::string job_table(std::span<const job::StoredJob> jobs) {
  std::vector<Cells> rows = rows_of(jobs);
  rows[0].insert(rows[0].end(), {"BEGAN", "LAST FAILURE"});
  for (std::size_t row = 0; const job::StoredJob& stored : jobs) {
    const job::AttemptRecord* const failure = stored.last_failure();
    rows[++row].push_back(time_since(stored.record.began));
    rows[row].push_back(failure != nullptr ? cause_text(*failure) : "-");
  }
  return fmt::format("{}\n", fmt::join(in_columns(rows), "\n"));
}

std::string narrow_job_table(std::span<const job::StoredJob> jobs) {
  std::vector<std::string> lines = in_columns(rows_of(jobs));
  for (std::size_t row = 0; const job::StoredJob& stored : jobs) {
    const job::AttemptRecord* const failure = stored.last_failure();
    lines[++row] += failure != nullptr ? "\n  last failure: " + cause_text(*failure) : "";
  }
  return fmt::format("{}\n", fmt::join(lines, "\n"));
}

std::string job_timeline(const job::StoredJob& stored) {
  std::string lines = summary_lines(stored) + "\n";
  if (stored.earlier.attempts > 0) {
    lines += earlier_attempts_text(stored.earlier) + "\n";
  }
  double longest = 0;
  for (const job::AttemptRecord& attempt : stored.record.attempts) {
    longest = std::max(longest, attempt.seconds.total());
  }
  for (std::uint64_t number = stored.earlier.attempts;
       const job::AttemptRecord& attempt : stored.record.attempts) {
    lines += attempt_lines(attempt, ++number, longest, stored.state());
  }
  std::vector<std::string> legend;
  legend.reserve(kMarks.size());
  for (std::size_t index = 0; index < kMarks.size(); ++index) {
    legend.push_back(fmt::format("{} {}", kMarks[index], job::kTimeParts.at(index).name));
  }
  return fmt::format("{}\n{}\n", lines, fmt::join(legend, "  "));
}

Json job_as_json(const job::StoredJob& stored) {
  const job::JobRecord& record = stored.record;
  const job::AttemptTotals totals = stored.totals();
  Json attempts = Json::array();
  for (const job::AttemptRecord& attempt : record.attempts) {
    attempts.emplace_back(job::json_of(attempt))["began"] = job::timestamp_of(attempt.began);
  }
  return {{"id", record.id},
          {"name", record.name},
          {"user", owner_of(stored)},
          {"state", name_of(stored.state())},
          {"pid", record.pid},
          {"command", stored.has_private_text ? Json(record.command) : Json()},
          {"began", job::timestamp_of(record.began)},
          {"updated_at", job::timestamp_of(stored.updated_at)},
          {"last_step", job::value_or_null(totals.last_step)},
          {"last_step_at",
           record.last_step_at ? Json(job::timestamp_of(*record.last_step_at)) : Json()},
          {"exit_status", job::value_or_null(record.exit_status)},
          {"gave_up", or_null(record.gave_up)},
          {"goodput", job::value_or_null(totals.goodput())},
          {"restarts", totals.restarts()},
          {"seconds_lost", totals.seconds_lost},
          {"seconds", job::json_of(totals.seconds)},
          {"attempts", std::move(attempts)}};
}

}  // namespace stoker::cli
