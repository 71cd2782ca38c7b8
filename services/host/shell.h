#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "services/host/command_line.h"
#include "services/host/endpoint_keeper.h"
#include "services/host/http_endpoint.h"
#include "services/host/service.h"
#include "services/stack/installed_program.h"

namespace stoker::host {

/// Runs one service as a daemon, from start to exit: config, lock, signals, metrics, health, and
/// the exit of a private daemon that is idle or outdated. Call `configure`, `start` and `run` in
/// turn. It blocks signals, so start it before the process has other threads.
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
  Status health() const;

  /// Whether a job would lose anything if the daemon stopped now.
  bool is_in_use() const;
  /// Whether a client that asked could have this daemon replaced now, were it outdated.
  bool can_retire() const;
  /// Returns whether the daemon is leaving its endpoint.
  bool retire_if_outdated();
  /// Gives the endpoint to another daemon. This one exits when its last client has gone.
  void step_aside();
  void mend_endpoint();
  /// Mends the endpoint unasked, where that is safe. Returns whether it has been deleted for good.
  bool check_endpoint();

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
  const InstalledProgram program_ = InstalledProgram::own();

  // These members are in this order because each must outlive those below it.
  EndpointKeeper endpoint_;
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
  bool was_endpoint_broken_ = false;  ///< As of the last `check_endpoint`.
  /// Why clients cannot reach the daemon, if its endpoint could not be mended.
  Status reachable_;
};

}  // namespace stoker::host
