#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <future>
#include <ranges>

#include "common/text.h"
#include "services/cli/commands/commands.h"
#include "services/cli/json.h"
#include "services/cli/progress.h"
#include "services/cli/readings.h"
#include "services/schema/daemon.capnp.h"
#include "services/schema/stager.capnp.h"
#include "services/stack/connect.h"
#include "services/stack/pool_files.h"
#include "services/stack/private_daemon.h"

namespace stoker::cli {
namespace {

constexpr Duration kStatusWait = 2s;
constexpr Duration kLongestStop = 10min;

Json status_of(const Home& home, Daemon daemon) {
  rpc::Channel channel({.endpoint = home.endpoint(daemon)});
  rpc::Request<schema::DaemonStatus> request;
  const auto reply = channel.call<schema::DaemonStatus>(request, Deadline::after(kStatusWait));
  if (!reply) {
    const std::optional<pid_t> pid = home.endpoint(daemon).holder();
    return {{"pid", pid ? Json(*pid) : Json()},
            {"healthy", false},
            {"metrics_url", nullptr},
            {"problem", pid ? reply.error().message : "not running"}};
  }
  const auto status = reply->get();
  const std::string_view problem = rpc::view(status.getProblem());
  return {
      {"pid", status.getPid()},
      {"healthy", problem.empty()},
      {"metrics_url", rpc::view(status.getMetricsUrl())},
      {"problem", problem.empty() ? Json() : Json(problem)},
      {"address", status.getAddress().size() == 0 ? Json() : Json(rpc::view(status.getAddress()))},
      {"version", rpc::view(status.getVersion())},
      {"system", home.uses_system(daemon)}};
}

/// An outdated daemon that `up` had to leave running may have finished its work since. This
/// replaces it, where `status_of` would advise running `up` again.
Json status_after_up(const Home& home, Daemon daemon) {
  Json status = status_of(home, daemon);
  if (status["healthy"] == false && status.contains("version") && !home.uses_system(daemon) &&
      start_private_daemon(home, daemon, Path(), Placement::kAsCaller, Deadline::never())) {
    return status_of(home, daemon);
  }
  return status;
}

/// Returns the pids of the system's stagers by their users, if the caller is root and has no stager
/// of its own. A stager answers only its own user, so nothing more is known of them.
std::map<std::string, std::optional<pid_t>> stagers_of_users(const Home& home) {
  std::map<std::string, std::optional<pid_t>> stagers;
  if (::geteuid() != 0 || !home.uses_system(Daemon::kCache) ||
      home.endpoint(Daemon::kStager).holder()) {
    return stagers;
  }
  for (const rpc::Endpoint& endpoint : Home::find(kSystemHome)->config_readers()) {
    if (endpoint.name == name_of(Daemon::kStager)) {
      const std::string folder = endpoint.directory.filename();
      stagers[folder.substr(endpoint.name.size() + 1)] = endpoint.holder();
    }
  }
  return stagers;
}

/// Returns whether all four are healthy. For root, the users' stagers stand in for its own.
bool report_status(const Home& home, bool as_json, Json (&read)(const Home&, Daemon)) {
  Json daemons;
  Json by_user;
  const auto stagers = stagers_of_users(home);
  bool all_healthy = true;
  for (const Daemon daemon : kDaemons) {
    const Json& status = daemons[std::string(name_of(daemon))] = read(home, daemon);
    if (daemon == Daemon::kStager && !stagers.empty()) {
      for (const auto& [user, pid] : stagers) {
        all_healthy = all_healthy && pid;
        by_user[user] = {{"pid", pid ? Json(*pid) : Json()}};
        if (!as_json) {
          fmt::print("{:<8} {:<12} {} for {}\n", name_of(daemon),
                     pid ? fmt::format("pid {}", *pid) : "-", pid ? "running" : "not running",
                     printable(user));
        }
      }
      continue;
    }
    const bool healthy = status["healthy"];
    all_healthy = all_healthy && healthy;
    if (!as_json) {
      fmt::print("{:<8} {:<12} {}\n", name_of(daemon),
                 status["pid"].is_null() ? "-" : "pid " + status["pid"].dump(),
                 healthy ? "healthy  " + status["metrics_url"].get<std::string>()
                         : status["problem"].get<std::string>());
      if (const Json address = status.value("address", Json()); !address.is_null()) {
        fmt::print("{:<21} other hosts: {}\n", "", address.get<std::string>());
      }
    }
  }
  if (as_json) {
    Json report{{"home", home.root().native()}, {"daemons", daemons}};
    if (!stagers.empty()) {
      report["stagers"] = by_user;
    }
    fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
  } else {
    fmt::print("{:<8} {}\n", "home", home.root());
  }
  return all_healthy;
}

/// Prints the daemons' warnings. One that several share is printed once, since all four read the
/// same config. Returns whether every private daemon accepted that config.
bool report_warnings(const Home& home) {
  fmt::print(stderr, "{}", compile::sandbox_warning(home));
  std::map<std::string, std::vector<std::string>> programs_by_warning;
  bool config_taken = true;
  for (const Daemon daemon : kDaemons) {
    const Reading reading = read_daemon(home, daemon, 500ms);
    config_taken = config_taken && (reading.reload_problem.empty() || home.uses_system(daemon));
    for (const std::string& warning : warnings_of(reading)) {
      programs_by_warning[warning].push_back(fmt::format("stoker-{}", name_of(daemon)));
    }
  }
  for (const auto& [warning, programs] : programs_by_warning) {
    fmt::print(stderr, "{}: {}\n", fmt::join(programs, ", "), warning);
  }
  return config_taken;
}

Result<int> status(bool as_json) {
  STOKER_ASSIGN(const Home home, own_home());
  report_warnings(home);
  return report_status(home, as_json, status_of) ? 0 : 1;
}

Result<int> up(bool as_json) {
  STOKER_ASSIGN(const Home home, own_home());
  std::vector<std::future<Status>> starts;
  starts.reserve(kDaemons.size());
  for (const Daemon daemon : kDaemons) {
    if (home.uses_system(daemon)) {
      continue;
    }
    if (const pid_t running = find_daemon(home.endpoint(daemon)).value_or(0); running > 0) {
      ::kill(running, SIGHUP);
    }
    starts.push_back(std::async(std::launch::async, start_private_daemon, home, daemon, Path(),
                                Placement::kAsCaller, Deadline::never()));
  }
  {
    const ProgressLine progress("starting the daemons");
    std::ranges::for_each(starts, &std::future<Status>::wait);
  }
  bool all_started = true;
  for (auto& start : starts) {
    if (const Status started = start.get(); !started) {
      fmt::print(stderr, "stoker: {}\n", started.error().message);
      all_started = false;
    }
  }
  if (!all_started) {
    return 1;
  }
  const bool config_taken = report_warnings(home);
  return report_status(home, as_json, status_after_up) && config_taken ? 0 : 1;
}

std::string work_left(const Home& home, Daemon daemon) {
  const Reading reading = read_daemon(home, daemon, 200ms);
  if (const double writes = reading.sum("stoker_stager_pending_writes"); writes > 0) {
    return fmt::format("snapshots to write: {}", writes);
  }
  const double backlog = reading.sum("stoker_cache_tier_backlog");
  return backlog > 0 ? fmt::format("entries to pass on: {}", backlog) : "";
}

/// Has the stager write what it holds, and returns why it could not. Any other trouble shows when
/// it is told to stop.
std::optional<Error> flush_stager(const Home& home, bool is_final, Deadline deadline) {
  const rpc::Endpoint endpoint = home.endpoint(Daemon::kStager);
  const pid_t running = find_daemon(endpoint).value_or(0);
  if (running <= 0) {
    return std::nullopt;
  }
  ::kill(running, SIGCONT);  // A stopped process would never answer.
  rpc::Channel channel({.endpoint = endpoint});
  rpc::Request<schema::StagerFlush> request;
  request->setIsFinal(is_final);
  const auto reply = channel.call<schema::StagerFlush>(request, deadline);
  return !reply && reply.error().code == Code::kStorageError ? std::optional(reply.error())
                                                             : std::nullopt;
}

Result<int> down(bool force) {
  STOKER_ASSIGN(const Home usual, own_home());
  const Home home = usual.without_system();
  std::optional<Error> unwritten;
  // Stop the dependent daemons first, since a private daemon would restart those that it depends
  // on.
  for (const Daemon daemon : kDaemons | std::views::reverse) {
    if (usual.uses_system(daemon)) {
      fmt::print(stderr, "stoker: stoker-{} is this host's own, and is left running\n",
                 name_of(daemon));
    }
    if (home.is_system()) {
      continue;
    }
    const ProgressLine progress(fmt::format("stopping stoker-{}", name_of(daemon)),
                                [&] { return work_left(home, daemon); });
    const Deadline deadline = Deadline::after(kLongestStop);
    if (daemon == Daemon::kStager) {
      unwritten = flush_stager(home, force, deadline);
      if (unwritten && !force) {
        unwritten->message +=
            "; the stager is left running, and keeps trying. `stoker down --force` stops it, and "
            "leaves a copy on this host's disk";
        continue;
      }
    }
    STOKER_TRY(stop_daemon(home, daemon, deadline));
  }
  return unwritten ? Result<int>(*unwritten) : 0;
}

}  // namespace

void add_stack_commands(Commands& commands) {
  const auto as_json = std::make_shared<bool>(false);
  commands
      .add("up",
           "Start the daemons that are missing or outdated, and have the rest reread their config",
           "STOKER_HOME=/scratch/stoker stoker up", [as_json] { return up(*as_json); })
      .add_flag("--json", *as_json, "Report as JSON");
  const auto force = std::make_shared<bool>(false);
  commands
      .add("down",
           "Have the daemons write out what they hold, and stop; exits with 1 if a step is not "
           "stored",
           "stoker down", [force] { return down(*force); })
      .add_flag("--force", *force, "Stop the stager even then");
  commands
      .add("status", "Show each daemon's health; exits with 1 unless all are healthy",
           "stoker status --json", [as_json] { return status(*as_json); })
      .add_flag("--json", *as_json, "Report as JSON");
}

}  // namespace stoker::cli
