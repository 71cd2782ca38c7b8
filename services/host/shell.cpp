#include "services/host/shell.h"

#include <fmt/format.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <csignal>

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

bool is_unlinked(const Fd& file) {
  struct stat status{};
  return ::fstat(file.get(), &status) == 0 && status.st_nlink == 0;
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
  STOKER_TRY(home_.create_for(daemon_));
  STOKER_ASSIGN(lock_, home_.endpoint(daemon_).lock());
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
  STOKER_TRY(server_->listen(home_.endpoint(daemon_)));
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
    if (const Status health = service_->health(); !health) {
      reply->setProblem(health.error().message);
    }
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
  Status health = service_->health();
  metrics_.gauge("stoker_healthy", "Whether the daemon can do its job").Set(health ? 1 : 0);
  metrics_.gauge("stoker_sessions", "Clients connected")
      .Set(static_cast<double>(server_->session_count()));
  http_->report_health(std::move(health));
  ::sd_notify(0, "WATCHDOG=1");
  if (server_->session_count() > 0 || !address_.empty() || service_->busy()) {
    last_active_ = clock_.now();
  } else if (line_.is_private) {
    // Once its home has been deleted, no client can find this daemon, and neither can `stoker
    // down`.
    if (is_unlinked(lock_) || clock_.now() - last_active_ > std::max<Duration>(idle_exit_, 1s)) {
      drain();
    }
  }
}

}  // namespace stoker::host
