#include "services/cli/top.h"

#include <fmt/chrono.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include "common/text.h"
#include "services/cli/foreground.h"
#include "services/cli/job_views.h"
#include "services/cli/json.h"
#include "services/cli/readings.h"
#include "services/stack/job_history.h"

namespace stoker::cli {
namespace {

enum class Unit : std::uint8_t {
  kLevel,
  kCount,  ///< Only grows, so its rate is shown too.
  kBytes,
  kByteCount,
  kSeconds,
};

struct Row {
  Daemon daemon;
  std::string_view key;
  std::string_view label;
  std::string_view series;
  Unit unit;
};

using enum Daemon;
using enum Unit;

// With the four headings and the footer, they fill 24 lines while there is no job.
// clang-format off
constexpr auto kRows = std::to_array<Row>({
    {kStager, "trainers", "ranks with a checkpointer", "stoker_stager_trainers", kLevel},
    {kStager, "at_risk_trainer_seconds", "work lost if a trainer dies now", R"(stoker_stager_at_risk_seconds{loss="trainer"})", kSeconds},
    {kStager, "at_risk_node_seconds", "work lost if this node dies now", R"(stoker_stager_at_risk_seconds{loss="node"})", kSeconds},
    {kStager, "saving_seconds", "time spent saving", "stoker_stager_save_seconds_sum", kSeconds},
    {kStager, "staged", "saves", "stoker_stager_staged_total", kCount},
    {kStager, "failed", "saves that failed", R"(stoker_stager_saves_total{result="failed"})", kCount},
    {kStager, "written_bytes", "written to storage", "stoker_stager_written_bytes_total", kByteCount},
    {kStager, "replicated_bytes", "sent to the peer", "stoker_stager_replicated_bytes_total", kByteCount},
    {kStager, "slot_bytes", "memory in slots", "stoker_stager_slot_bytes", kBytes},
    {kCompile, "compiling_seconds", "time spent compiling", "stoker_compile_build_seconds_sum", kSeconds},
    {kCompile, "builds", "builds", "stoker_compile_builds_total", kCount},
    {kCompile, "queued", "builds waiting", "stoker_compile_queue_depth", kLevel},
    {kCache, "saved_seconds", "compile time saved", "stoker_cache_saved_seconds_total", kSeconds},
    {kCache, "hits", "hits", R"(stoker_cache_lookups_total{result="hit"})", kCount},
    {kCache, "misses", "misses", R"(stoker_cache_lookups_total{result="miss"})", kCount},
    {kCache, "disk_bytes", "on disk", "stoker_cache_disk_bytes", kBytes},
    {kAgent, "healthy_devices", "healthy devices", "stoker_agent_device_healthy", kLevel},
    {kAgent, "faults", "faults", "stoker_agent_faults_total", kCount},
    {kAgent, "reserved_bytes", "memory reserved", "stoker_agent_reserved_bytes", kBytes},
});
// clang-format on

/// The screen lists at most this many jobs, and as many holders of memory.
constexpr std::size_t kMostJobsShown = 8;

struct Frame {
  Instant at = std::chrono::steady_clock::now();
  std::map<Daemon, Reading> readings;
  std::vector<job::StoredJob> jobs;
};

Frame read_frame(const Home& home) {
  Frame frame;
  for (const Daemon daemon : kDaemons) {
    frame.readings[daemon] = read_daemon(home, daemon);
  }
  frame.jobs = read_jobs(home, WhichJobs::kLive).jobs;
  return frame;
}

std::string amount(double value, Unit unit) {
  if (unit == kBytes || unit == kByteCount) {
    return to_string(Bytes{static_cast<std::uint64_t>(value)});
  }
  return unit == kSeconds ? to_string(from_seconds(value)) : fmt::format("{:.0f}", value);
}

std::string state_of(const Reading& reading) {
  if (!reading.problem.empty()) {
    return printable(reading.problem);
  }
  const std::vector<std::string> warnings = warnings_of(reading);
  return warnings.empty() ? "healthy" : fmt::format("healthy, but {}", fmt::join(warnings, "; "));
}

/// Returns the stager's memory by job, largest first.
std::vector<Reading::Series> slots_by_job(const Frame& frame) {
  auto holders = frame.readings.at(kStager).series("stoker_stager_job_slot_bytes");
  std::ranges::stable_sort(holders, std::greater(), &Reading::Series::value);
  return holders;
}

std::string draw_jobs(std::span<const job::StoredJob> jobs) {
  if (jobs.size() <= kMostJobsShown) {
    return jobs.empty() ? "" : narrow_job_table(jobs);
  }
  return fmt::format("{}and {} more; see `stoker jobs`\n",
                     narrow_job_table(jobs.first(kMostJobsShown)), jobs.size() - kMostJobsShown);
}

std::string draw_slots(const Frame& frame) {
  std::vector<Reading::Series> holders = slots_by_job(frame);
  holders.resize(std::min(holders.size(), kMostJobsShown));
  std::string lines;
  for (auto& [labels, bytes] : holders) {
    const std::string& held_for = labels["held_for"];
    const std::string id = labels["job_id"].empty() ? "" : "  " + short_id(labels["job_id"]);
    lines += fmt::format("    {:<30}{:>12}{}{}\n",
                         printable(fmt::format("{} of {}", labels["job_name"], labels["user"])),
                         amount(bytes, kBytes), id,
                         held_for == "restart" ? "  kept for a restart"
                         : held_for == "peer"  ? "  a peer's replica"
                                               : "");
  }
  return lines;
}

std::string draw(const Frame& now, const Frame& before) {
  std::string screen = draw_jobs(now.jobs);
  for (const Row* last = nullptr; const Row& row : kRows) {
    const Reading& reading = now.readings.at(row.daemon);
    if (const Row* above = std::exchange(last, &row);
        above == nullptr || above->daemon != row.daemon) {
      screen += fmt::format("{:<8} {}\n", name_of(row.daemon), state_of(reading));
    }
    if (reading.metrics.empty()) {
      continue;
    }
    const double value = reading.sum(row.series);
    screen += fmt::format("  {:<32}{:>12}", row.label, amount(value, row.unit));
    const Reading& earlier = before.readings.at(row.daemon);
    if (const double growth = value - earlier.sum(row.series);
        (row.unit == kCount || row.unit == kByteCount) && earlier.pid == reading.pid &&
        !earlier.metrics.empty() && growth > 0) {
      const double rate = growth / to_seconds(now.at - before.at);
      screen += fmt::format(
          "{:>14}/s", row.unit == kCount ? fmt::format("{:.1f}", rate) : amount(rate, kBytes));
    }
    screen += '\n';
    if (row.key == "slot_bytes") {
      screen += draw_slots(now);
    }
  }
  return screen;
}

std::string as_json(const Frame& frame) {
  Json daemons;
  for (const Row& row : kRows) {
    const Reading& reading = frame.readings.at(row.daemon);
    auto& daemon = daemons[std::string(name_of(row.daemon))];
    daemon["state"] = state_of(reading);
    if (!reading.metrics.empty()) {
      const double value = reading.sum(row.series);
      daemon[std::string(row.key)] =
          row.unit == kSeconds ? Json(value) : Json(static_cast<std::uint64_t>(value));
    }
  }
  Json jobs = Json::array();
  std::ranges::transform(frame.jobs, std::back_inserter(jobs), job_as_json);
  Json slots = Json::array();
  for (const auto& [labels, bytes] : slots_by_job(frame)) {
    slots.emplace_back(labels)["bytes"] = static_cast<std::uint64_t>(bytes);
  }
  return Json{{"daemons", daemons}, {"jobs", jobs}, {"slots", slots}}.dump(
      2, ' ', false, Json::error_handler_t::replace);
}

/// The alternate screen, with long lines cut and keys delivered as they are pressed, Ctrl-C among
/// them. Make it before the process has other threads.
class Terminal {
 public:
  Terminal() {
    ::tcgetattr(STDIN_FILENO, &before_);
    termios raw = before_;
    raw.c_lflag &= ~(ICANON | ECHO | ISIG);
    ::tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    (void)std::fputs("\x1b[?1049h\x1b[?7l", stdout);
  }
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal() {
    (void)std::fputs("\x1b[?7h\x1b[?1049l", stdout);
    ::tcsetattr(STDIN_FILENO, TCSANOW, &before_);
  }

  /// Drops the lines that would push the first ones off the screen.
  static void show(std::string_view lines, std::string_view footer) {
    winsize size{};
    ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    for (auto count = std::ranges::count(lines, '\n'); size.ws_row > 1 && count >= size.ws_row;
         --count) {
      lines = lines.substr(0, lines.rfind('\n', lines.size() - 2) + 1);
    }
    fmt::print("\x1b[H\x1b[J{}{}", lines, footer);
    (void)std::fflush(stdout);
  }

  /// Waits until the deadline. Returns false if q, Ctrl-C or a signal came first.
  bool wait(Deadline deadline) const {
    std::array<pollfd, 2> events{
        {{foreground_.signals().get(), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}}};
    while (::poll(events.data(), events.size(), deadline.poll_timeout()) > 0) {
      char key = 0;
      if (events[0].revents != 0 || ::read(STDIN_FILENO, &key, 1) != 1 || key == 'q' ||
          key == static_cast<char>(before_.c_cc[VINTR])) {
        return false;
      }
    }
    return true;
  }

 private:
  Foreground foreground_;
  termios before_{};
};

}  // namespace

Result<int> top(const TopOptions& options) {
  STOKER_ASSIGN(const Home home, own_home());
  if (options.as_json || options.once || ::isatty(STDOUT_FILENO) == 0 ||
      ::isatty(STDIN_FILENO) == 0) {
    const Frame now = read_frame(home);
    fmt::print("{}", options.as_json ? as_json(now) + "\n" : draw(now, now));
    return 0;
  }
  const Terminal terminal;
  Frame before = read_frame(home);
  for (Frame now = before;; before = std::exchange(now, read_frame(home))) {
    Terminal::show(draw(now, before),
                   fmt::format("q quits  {:%H:%M:%S}  {}", fmt::localtime(std::time(nullptr)),
                               printable(home.root().native())));
    if (!terminal.wait(Deadline::after(from_seconds(options.interval)))) {
      return 0;
    }
  }
}

}  // namespace stoker::cli
