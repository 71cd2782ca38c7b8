#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "services/host/command_line.h"
#include "services/host/http_endpoint.h"
#include "services/host/service.h"

namespace stoker::host {

/// Runs one service as a daemon, from start to exit: config, lock, signals, metrics, health, and
/// the exit of an idle private daemon. Call `configure`, `start` and `run` in turn. It blocks
/// signals, so start it before the process has other threads.
class Shell {
 public:
  Shell(Daemon daemon, std::unique_ptr<Service> service);

  const Settings& settings() const { return settings_; }
  Status configure(CommandLine line);
  /// Takes the lock and starts the service. Clients can connect once this returns.
  Status start(FileSystem& files, Launcher& launcher);
  /// Serves until told to stop, and returns once the service has drained.
  void run();

 private:
  static constexpr const char* kAnyLocalPort = "127.0.0.1:0";

  Status watch_signals();
  Status serve_metrics();
  Status serve_other_hosts();
  void observe_requests();
  void answer_status();
  void reload();
  void note_reload(std::string problem);
  void note_restart_needed();
  void drain();
  void tick();

  const Daemon daemon_;
  Settings settings_;
  std::string log_level_ = "info";
  std::string metrics_address_ = kAnyLocalPort;
  std::string listen_;
  Duration idle_exit_ = 1h;
  /// Each key's value when the daemon started.
  std::map<std::string, std::string> started_with_;
  std::string reload_problem_;
  std::vector<std::string> keys_awaiting_restart_;
  CommandLine line_;
  Home home_;

  // These members are in this order because each must outlive those below it.
  Fd lock_;
  Fd signals_;
  SystemClock clock_;
  Metrics metrics_;
  std::unique_ptr<HttpEndpoint> http_;
  std::unique_ptr<EventLoop> loop_;
  std::unique_ptr<rpc::Server> server_;
  std::unique_ptr<Context> context_;
  std::unique_ptr<Service> service_;

  /// The daemon's KEY@HOST:PORT, which is empty unless it serves other hosts.
  std::string address_;
  Instant last_active_ = clock_.now();
  bool draining_ = false;
};

}  // namespace stoker::host
