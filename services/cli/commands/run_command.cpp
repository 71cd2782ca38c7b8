#include <unistd.h>

#include <CLI/CLI.hpp>
#include <fstream>

#include "common/process/subprocess.h"
#include "services/cli/commands/commands.h"
#include "services/cli/foreground.h"
#include "services/cli/run_report.h"
#include "services/client/compile/run_log.h"
#include "services/stack/connect.h"
#include "services/stack/job_history.h"
#include "services/stack/pool_files.h"

namespace stoker::cli {
namespace {

constexpr std::string_view kWrapper = "stoker-c++";

struct RunOptions {
  std::vector<std::string> command;
  int restarts = 0;
  bool as_json = false;
};

Environment caching_environment(const Home& home) {
  Environment environment = current_environment();
  if (const std::string& compiler = environment["CXX"];
      !compiler.empty() && Path(compiler).filename() != kWrapper) {
    environment["STOKER_CXX"] = compiler;
  }
  // This is the bare name and not a path, because PyTorch puts the value in its graph keys, which
  // should match across installations.
  environment["CXX"] = kWrapper;
  environment["PATH"] = fmt::format("{}:{}", environment_variable("PATH").value_or("/usr/bin:/bin"),
                                    program_directory());
  environment["STOKER_HOME"] = home.root();
  environment["STOKER_TORCH_COMPILE"] = "1";
  environment["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0";
  return environment;
}

/// Starts the cache and the pool before the job does, so that the user sees why one cannot start.
/// The job runs all the same.
void start_daemons() {
  for (const Daemon daemon : {Daemon::kCache, Daemon::kCompile}) {
    if (const auto options = channel_options({}, daemon); options && options->start_daemon) {
      if (const Status started = options->start_daemon(Deadline::after(3s)); !started) {
        say(fmt::format("stoker: {}\n", started.error().message));
      }
    }
  }
}

Result<int> run_job(const RunOptions& options) {
  STOKER_ASSIGN(const Home home, Home::find());
  Command command{.arguments = options.command,
                  .environment = caching_environment(home),
                  .die_with_parent = true,
                  .keep_ignored_signals = true};
  STOKER_ASSIGN(command.descriptors, inherited_descriptors());
  start_daemons();
  say(compile::sandbox_warning(home));

  const Fd log = compile::create_run_log(*command.environment);
  const std::string log_path = command.environment->at("STOKER_RUN_LOG");

  job::JobRecord record;
  record.id = command.environment->at("STOKER_RUN_ID");
  record.name = Path(options.command[0]).filename();
  record.pid = ::getpid();
  record.command = options.command;
  record.began = SystemClock().wall();
  JobPublisher publisher(home);
  const auto publish = [&] {
    if (const Status published = publisher.publish(record); !published) {
      say(fmt::format("stoker: {}\n", published.error().message));
    }
  };

  Foreground foreground;
  for (int restarts = 0;; ++restarts) {
    job::AttemptRecord& attempt = record.attempts.emplace_back();
    attempt.began = SystemClock().wall();
    publish();
    STOKER_ASSIGN(const ExitStatus status, foreground.run(command));
    attempt.cause = status.success()            ? job::Cause::kFinished
                    : foreground.told_to_stop() ? job::Cause::kStopped
                    : status.signal != 0        ? job::Cause::kSignal
                                                : job::Cause::kExit;
    attempt.ending = status.describe();
    attempt.seconds.starting = to_seconds(SystemClock().wall() - attempt.began);
    if (status.success() || foreground.told_to_stop() || restarts == options.restarts) {
      record.exit_status = status.shell_code();
      publish();
      std::ifstream lines(log_path);
      say(report_run(lines, record, options.as_json));
      foreground.die_if_interrupted(status);
      return status.shell_code();
    }
    say(fmt::format("stoker: {} ended with {}; restart {} of {}\n", options.command[0],
                    status.describe(), restarts + 1, options.restarts));
  }
}

}  // namespace

void add_run_command(Commands& commands) {
  const auto options = std::make_shared<RunOptions>();
  CLI::App& command = commands.add("run", "Run the command after -- with compile caching on",
                                   "stoker run --restarts 3 -- python train.py",
                                   [options] { return run_job(*options); });
  command.add_option("--restarts", options->restarts, "Start it again if it fails, up to N times")
      ->type_name("N")
      ->check(CLI::Range(0, 1'000'000).description(""));
  command.add_flag("--json", options->as_json, "Give the closing report as one line of JSON");
  options->command = commands.trailing();
  command.parse_complete_callback([options] {
    if (options->command.empty()) {
      throw CLI::ValidationError("give the command after --");
    }
    if (const std::string& program = options->command.front();
        program.ends_with(".py") && ::access(program.c_str(), F_OK) == 0 &&
        ::access(program.c_str(), X_OK) != 0) {
      throw CLI::ValidationError(program, "not executable; put python before it");
    }
  });
}

}  // namespace stoker::cli
