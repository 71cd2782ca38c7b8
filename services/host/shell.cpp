#include "services/host/shell.h"

#include <fmt/format.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "common/text.h"
#include "common/version.h"
#include "services/host/log.h"
#include "services/host/trace.h"
#include "services/schema/daemon.capnp.h"
#include "services/stack/keys.h"

namespace stoker::host {
namespace {

sigset_t handled_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    ::sigaddset(&signals, number);
  }
  return signals;
}

/// The pool stays connected to the cache for as long as it runs, whether or not it has work.
bool is_pool(const rpc::Peer& peer) {
  std::string name;
  std::ifstream(fmt::format("/proc/{}/comm", peer.pid)) >> name;
  return name == fmt::format("stoker-{}", name_of(Daemon::kCompile));
}

/// Reads the allow-list, but only for a daemon that serves other hosts. A mistake in the file
/// should not trouble one that has no use for it.
Result<rpc::AllowList> read_keys(const Home& home, Daemon daemon, bool listens) {
  return listens ? keys_admitted_by(home, daemon) : rpc::AllowList();
}

}  // namespace

Shell::Shell(Daemon daemon, std::unique_ptr<Service> service)
    : daemon_(daemon), service_(std::move(service)) {
  service_->declare(settings_);
  settings_.add("log_level", log_level_, {"debug", "info", "warning", "error"}, "What to log");
  settings_.add_address("metrics_address", metrics_address_,
                        "Where to serve metrics and health; port 0 takes a free one");
  settings_.add_address(
      "listen", listen_,
      "HOST:PORT on which to serve listed keys on other hosts, with no idle_exit");
  settings_.add("idle_exit", idle_exit_, "How long a private daemon stays with nothing to do");
  settings_.mark_start_only({"metrics_address", "listen"});
}

Status Shell::configure(CommandLine line) {
  STOKER_ASSIGN(home_, Home::find());
  line_ = std::move(line);
  if (line_.is_private) {
    log::rotate_as(home_.log_file(daemon_));
  }
  if (line_.config.file.empty()) {
    line_.config.file = home_.config_file();
  }
  STOKER_TRY(load_config(settings_, line_.config));
  log::set_level(log_level_);
  for (const std::string& warning : misspelt_variables(settings_, daemon_)) {
    log::warning("{}", warning);
  }
  for (const Setting& setting : settings_.all()) {
    started_with_[setting.key] = setting.print();
  }
  if (line_.check_config) {
    STOKER_TRY(read_keys(home_, daemon_, !listen_.empty()));
  }
  return {};
}

Status Shell::start(FileSystem& files, Launcher& launcher) {
  STOKER_ASSIGN(loop_, EventLoop::create());
  STOKER_TRY(watch_signals());
  // The stager writes files as its user, so it serves no other.
  const bool is_shared = home_.is_system() && daemon_ != Daemon::kStager;
  if (is_shared) {
    ::umask(0007);  // The daemon's group must be able to use its sockets.
  }
  STOKER_TRY(endpoint_.lock(home_, daemon_, program_.to_text()));
  STOKER_TRY(serve_metrics());
  server_ = std::make_unique<rpc::Server>(*loop_);
  if (is_shared) {
    server_->admit_other_users();
  }
  context_ = std::make_unique<Context>(
      Context{*loop_, *server_, metrics_, files, launcher, clock_, home_,
              Stack{.home = home_.root(), .autostart = line_.is_private}, line_.is_private});
  STOKER_TRY(service_->start(*context_));
  STOKER_TRY(serve_other_hosts());
  answer_status();
  observe_requests();
  tick();
  loop_->every(1s, [this] { tick(); });
  http_->set_ready(true);
  STOKER_TRY(endpoint_.listen(*loop_, *server_, [this] { mend_endpoint(); }));
  ::sd_notify(0, "READY=1");
  log::info("version {} is ready in {}; metrics are at {}", kVersion, home_.root(),
            http_->metrics_url());
  return {};
}

void Shell::run() {
  loop_->run();
  // Turn off systemd's watchdog. Any ping arms it, even during a stop, and no more are sent while
  // the stores and memory are being closed, which can take long.
  ::sd_notify(0, "WATCHDOG_USEC=0");
  log::info("stopped");
}

Status Shell::watch_signals() {
  const sigset_t signals = handled_signals();
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // With these two signals ignored, the write that would have raised one returns an error instead.
  (void)std::signal(SIGPIPE, SIG_IGN);
  (void)std::signal(SIGXFSZ, SIG_IGN);
  signals_ = Fd(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  return loop_->watch(signals_.get(), [this] {
    signalfd_siginfo received{};
    if (::read(signals_.get(), &received, sizeof received) == sizeof received) {
      received.ssi_signo == SIGHUP ? reload() : drain();
    }
  });
}

Status Shell::serve_metrics() {
  // Every user of the host can reach the default address, and a reason may name a job's directory.
  const auto reasons = metrics_address_ == kAnyLocalPort ? HttpEndpoint::Reasons::kWithheld
                                                         : HttpEndpoint::Reasons::kShown;
  auto endpoint = HttpEndpoint::listen(metrics_address_, metrics_, reasons);
  // A job waits for a private daemon, and its work matters more than where its metrics are.
  if (!endpoint && line_.is_private && endpoint.error().code == Code::kUnavailable) {
    log::warning("{}; taking a free port instead", endpoint.error().message);
    endpoint = HttpEndpoint::listen(kAnyLocalPort, metrics_, HttpEndpoint::Reasons::kWithheld);
  }
  STOKER_ASSIGN(http_, std::move(endpoint));
  return {};
}

Status Shell::serve_other_hosts() {
  if (listen_.empty()) {
    return {};
  }
  STOKER_ASSIGN(const rpc::Identity identity, identity_of(home_, key_owner(daemon_)));
  STOKER_ASSIGN(rpc::AllowList keys, keys_admitted_by(home_, daemon_));
  server_->allow(std::move(keys));
  STOKER_ASSIGN(const std::string bound, server_->listen_tcp(listen_, identity));
  address_ = fmt::format("{}@{}", identity.public_key, bound);
  log::info("serving other hosts as {}", address_);
  return {};
}

void Shell::answer_status() {
  using schema::DaemonStatus;
  server_->handle<DaemonStatus>([this](const rpc::Call<DaemonStatus>& call) {
    rpc::Call<DaemonStatus>::Reply reply;
    reply->setPid(::getpid());
    reply->setVersion(std::string(kVersion));
    reply->setMetricsUrl(http_->metrics_url());
    reply->setAddress(address_);
    reply->setReloadProblem(reload_problem_);
    reply->setKeysAwaitingRestart(fmt::to_string(fmt::join(keys_awaiting_restart_, ", ")));
    if (const Status healthy = health(); !healthy) {
      reply->setProblem(healthy.error().message);
    } else if (program_.has_changed()) {
      const std::string change = fmt::format("its program {} has been deleted, moved or replaced",
                                             printable(program_.path().native()));
      if (can_retire()) {
        reply->setProblem(change + "; `stoker up` or the next job starts a new one");
      } else if (!line_.is_private) {
        reply->setOutdated(change + "; restart it");
      } else if (service_->succession() == Succession::kSideBySide) {
        reply->setProblem(change + "; run `stoker up` once its clients have gone");
      } else {
        reply->setOutdated(change + "; it serves on while it is in use");
      }
    }
    call.reply(std::move(reply));
  });
  server_->handle<schema::DaemonRetire>([this](const rpc::Call<schema::DaemonRetire>& call) {
    rpc::Call<schema::DaemonRetire>::Reply reply;
    reply->setIsLeaving(retire_if_outdated());
    call.reply(std::move(reply));
  });
  server_->handle<schema::DaemonMetrics>([this](const rpc::Call<schema::DaemonMetrics>& call) {
    rpc::Call<schema::DaemonMetrics>::Reply reply;
    reply->setText(rpc::data(metrics_.render(JobNames::kShown)));
    call.reply(std::move(reply));
  });
  trace::serve(*server_);
}

void Shell::observe_requests() {
  struct Series {
    Histogram& seconds;
    Counter& errors;
  };
  std::map<std::string, Series, std::less<>> by_method;
  for (const std::string& method : server_->method_names()) {
    const Labels labels{{"method", method}};
    by_method.emplace(
        method,
        Series{metrics_.histogram("stoker_rpc_seconds", "Time from request to answer", labels),
               metrics_.counter("stoker_rpc_errors_total", "Requests that got an error", labels)});
  }
  server_->observe([this, by_method = std::move(by_method)](const rpc::AnsweredRequest& answered) {
    last_active_ = clock_.now();
    if (const auto series = by_method.find(answered.method); series != by_method.end()) {
      series->second.seconds.Observe(to_seconds(last_active_ - answered.received));
      series->second.errors.Increment(answered.error ? 1 : 0);
    }
    trace::record_request(answered);
  });
  note_reload("");
  note_restart_needed();
  metrics_.gauge("stoker_build_info", "Always 1", {{"version", std::string(kVersion)}}).Set(1);
}

void Shell::reload() {
  // `stoker up` sends the signal, and from another network namespace it cannot recall the daemon.
  mend_endpoint();
  // The keys are reloaded separately, so that a mistake in the config cannot keep a revoked key
  // working.
  const auto keys = read_keys(home_, daemon_, !address_.empty());
  if (keys) {
    server_->allow(*keys);
  } else {
    log::error("keeping the old keys: {}", keys.error().message);
  }
  const Status loaded = load_config(settings_, line_.config);
  if (!loaded) {
    note_reload(loaded.error().message);
    log::error("keeping the old config: {}", loaded.error().message);
    return;
  }
  note_reload(keys ? "" : keys.error().message);
  log::set_level(log_level_);
  service_->reload();
  note_restart_needed();
  log::info("reloaded {}", line_.config.file);
}

void Shell::note_reload(std::string problem) {
  reload_problem_ = std::move(problem);
  metrics_.gauge("stoker_config_valid", "0 if the last reload kept the old config or keys")
      .Set(reload_problem_.empty() ? 1 : 0);
}

void Shell::note_restart_needed() {
  keys_awaiting_restart_.clear();
  for (const Setting& setting : settings_.all()) {
    if (const std::string& old = started_with_[setting.key];
        setting.start_only && setting.print() != old) {
      log::warning("{}.{} stays {} until a restart", name_of(daemon_), setting.key, old);
      keys_awaiting_restart_.push_back(setting.key);
    }
  }
  metrics_.gauge("stoker_restart_needed", "1 if a reload changed a key that is read only at start")
      .Set(keys_awaiting_restart_.empty() ? 0 : 1);
}

void Shell::drain() {
  if (!std::exchange(draining_, true)) {
    log::info("finishing what is under way");
    http_->set_ready(false);
    ::sd_notify(0, "STOPPING=1");
    service_->drain([this] { loop_->stop(); });
  }
}

void Shell::tick() {
  Status healthy = health();
  metrics_.gauge("stoker_healthy", "Whether the daemon can do its job").Set(healthy ? 1 : 0);
  metrics_.gauge("stoker_sessions", "Clients connected")
      .Set(static_cast<double>(server_->session_count()));
  http_->report_health(std::move(healthy));
  ::sd_notify(0, "WATCHDOG=1");
  const bool is_idle = server_->session_count() == 0 && address_.empty() && !service_->busy();
  if (!is_idle) {
    last_active_ = clock_.now();
  }
  if (endpoint_.is_released()) {
    if (!is_in_use()) {
      drain();
    }
    return;
  }
  // A private home may be on a network file system, where a stall would stop this thread. So a
  // daemon that jobs are using looks there only when it is recalled.
  const bool is_lost = (is_idle || home_.is_system()) && check_endpoint();
  if (is_idle && line_.is_private &&
      (is_lost || clock_.now() - last_active_ > std::max<Duration>(idle_exit_, 1s))) {
    endpoint_.hold_recalls();
    drain();
  }
}

Status Shell::health() const { return reachable_ ? service_->health() : reachable_; }

bool Shell::is_in_use() const {
  return service_->holds_work() || !std::ranges::all_of(server_->working_peers(), is_pool);
}

bool Shell::can_retire() const {
  // Two daemons cannot both listen at the address for other hosts.
  const bool can_overlap = service_->succession() == Succession::kSideBySide && address_.empty();
  return line_.is_private && (can_overlap || !is_in_use());
}

bool Shell::retire_if_outdated() {
  if (draining_ || endpoint_.is_released()) {
    return endpoint_.is_released() || !is_in_use();
  }
  if (!can_retire() || !program_.has_changed()) {
    return false;
  }
  log::info("making way for a new daemon, since {} has changed", program_.path());
  if (is_in_use()) {
    step_aside();
  } else {
    server_->stop_listening();
    endpoint_.hold_recalls();
    drain();
  }
  return true;
}

void Shell::step_aside() {
  // The next daemon needs the metrics address.
  if (auto moved =
          HttpEndpoint::listen(kAnyLocalPort, metrics_, HttpEndpoint::Reasons::kWithheld)) {
    http_ = *std::move(moved);
  }
  endpoint_.release();
}

void Shell::mend_endpoint() {
  if (endpoint_.is_released() || endpoint_.is_intact()) {
    reachable_ = {};
    return;
  }
  // Whoever deletes a home wants a new stack, and this daemon's data has gone with it. Only a
  // stager keeps all that matters in memory, where a restarted job must find it.
  if (endpoint_.has_lost_home() && (daemon_ != Daemon::kStager || !is_in_use())) {
    log::info("making way for a new daemon, since the home has been deleted");
    step_aside();
    return;
  }
  const Status mended = endpoint_.mend();
  if (mended) {
    log::warning("made the lock or sockets again, since something had deleted them");
    reachable_ = {};
  } else if (mended.error().code == Code::kAlreadyExists) {
    log::warning("making way, since {}", mended.error().message);
    step_aside();
  } else if (reachable_) {
    reachable_ = within("its sockets have been deleted", mended.error());
    log::error("{}", reachable_.error().message);
  }
}

bool Shell::check_endpoint() {
  const bool is_broken = !endpoint_.is_intact();
  // Wait a tick before mending, so as not to put files into a folder that is being removed.
  if (!std::exchange(was_endpoint_broken_, is_broken) && is_broken) {
    return false;
  }
  if (!home_.is_system() && !endpoint_.has_folder()) {
    return true;
  }
  mend_endpoint();
  return false;
}

}  // namespace stoker::host
