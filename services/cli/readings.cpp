#include "services/cli/readings.h"

#include <unistd.h>

#include <sstream>

#include "services/rpc/channel.h"
#include "services/schema/daemon.capnp.h"

namespace stoker::cli {
namespace {

/// Reads `name="value",name="value"}`, undoing the escapes of Prometheus's text format.
std::map<std::string, std::string> parse_labels(std::string_view text) {
  std::map<std::string, std::string> labels;
  for (std::size_t equals = 0; (equals = text.find("=\"")) != text.npos;) {
    std::string& value = labels[std::string(text.substr(0, equals))];
    std::size_t at = equals + 2;
    for (; at + 1 < text.size() && text[at] != '"'; ++at) {
      const bool is_escaped = text[at] == '\\';
      at += is_escaped ? 1 : 0;
      value += is_escaped && text[at] == 'n' ? '\n' : text[at];
    }
    text.remove_prefix(std::min(at + 2, text.size()));
  }
  return labels;
}

}  // namespace

std::vector<Reading::Series> Reading::series(std::string_view name) const {
  const std::string start = fmt::format("{}{{", name);
  std::vector<Series> found;
  for (auto at = metrics.lower_bound(start); at != metrics.end() && at->first.starts_with(start);
       ++at) {
    found.push_back({parse_labels(std::string_view(at->first).substr(start.size())), at->second});
  }
  return found;
}

double Reading::sum(std::string_view name) const {
  double total = 0;
  for (auto at = metrics.lower_bound(name); at != metrics.end() && at->first.starts_with(name);
       ++at) {
    total += at->first.size() == name.size() || at->first[name.size()] == '{' ? at->second : 0;
  }
  return total;
}

std::vector<std::string> warnings_of(const Reading& reading) {
  constexpr auto kSigns = std::to_array<std::pair<std::string_view, const char*>>({
      {R"(stoker_cache_tier_down{tier="upstream"})",
       "its upstream cannot be used, and its log says why"},
      {R"(stoker_cache_tier_down{tier="object_store"})",
       "its object store cannot be used, and its log says why"},
      {"stoker_stager_peer_down", "its peer cannot be used, and its log says why"},
      {"stoker_stager_storage_outages", "storage cannot take a job's steps"},
  });
  std::vector<std::string> warnings;
  for (const auto& [series, meaning] : kSigns) {
    if (reading.sum(series) > 0) {
      warnings.emplace_back(meaning);
    }
  }
  if (!reading.reload_problem.empty()) {
    warnings.push_back("its last reload failed: " + reading.reload_problem);
  }
  if (!reading.keys_awaiting_restart.empty()) {
    warnings.push_back("it must be restarted to apply " + reading.keys_awaiting_restart);
  }
  if (!reading.outdated.empty()) {
    warnings.push_back(reading.outdated);
  }
  if (reading.private_twin != 0) {
    warnings.push_back(fmt::format(
        "jobs that began while it was stopped use a private one (pid {}), whose work is not shown; "
        "`stoker down` stops that",
        reading.private_twin));
  }
  return warnings;
}

Result<Home> own_home() {
  STOKER_ASSIGN(Home home, Home::find());
  if (::access(home.endpoint(Daemon::kCache).directory.c_str(), X_OK) != 0 && errno == EACCES) {
    return fail(Code::kPermissionDenied, "the stack in {} is another user's; set STOKER_HOME",
                home.root());
  }
  return home;
}

Reading read_daemon(const Home& home, Daemon daemon, Duration timeout) {
  rpc::Channel channel({.endpoint = home.endpoint(daemon)});
  rpc::Request<schema::DaemonStatus> ask_status;
  const auto status = channel.call<schema::DaemonStatus>(ask_status, Deadline::after(timeout));
  if (!status) {
    const pid_t pid = home.endpoint(daemon).holder().value_or(0);
    return {.pid = pid, .problem = pid != 0 ? status.error().message : "not running"};
  }
  Reading reading{(*status)->getPid(),
                  (*status)->getVersion(),
                  (*status)->getProblem(),
                  (*status)->getReloadProblem(),
                  (*status)->getKeysAwaitingRestart(),
                  (*status)->getOutdated()};
  if (home.uses_system(daemon) && !home.is_system()) {
    reading.private_twin = home.without_system().endpoint(daemon).holder().value_or(0);
  }
  rpc::Request<schema::DaemonMetrics> ask_metrics;
  if (const auto reply =
          channel.call<schema::DaemonMetrics>(ask_metrics, Deadline::after(timeout))) {
    std::istringstream lines{std::string(rpc::view((*reply)->getText()))};
    for (std::string line; std::getline(lines, line);) {
      if (const std::size_t space = line.rfind(' '); !line.starts_with('#') && space != line.npos) {
        reading.metrics[line.substr(0, space)] = std::strtod(&line[space], nullptr);
      }
    }
  }
  return reading;
}

}  // namespace stoker::cli
