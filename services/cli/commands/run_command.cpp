#include <unistd.h>

#include <CLI/CLI.hpp>
#include <fstream>

#include "common/process/subprocess.h"
#include "common/text.h"
#include "services/cli/commands/commands.h"
#include "services/cli/foreground.h"
#include "services/cli/run_report.h"
#include "services/cli/supervisor/job_supervisor.h"
#include "services/client/compile/run_log.h"
#include "services/contracts/job/job_label.h"
#include "services/stack/connect.h"
#include "services/stack/pool_files.h"

namespace stoker::cli {
namespace {

constexpr std::string_view kWrapper = "stoker-c++";
/// Turns the adapters on, and names the file in which they note the checkpoints of this job.
constexpr const char* kCheckpointsVariable = "STOKER_CHECKPOINTS";

struct RunOptions {
  std::vector<std::string> command;
  std::string name;
  int restarts = 0;
  std::string hang_timeout = "auto";
  bool no_standby = false;
  bool stages_checkpoints = false;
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

Result<Duration> parse_hang_time(std::string_view text) {
  Result<Duration> time = parse_duration(text);
  if (!time || *time < 1s) {
    return fail(Code::kInvalidArgument, "\"{}\" is not a time of 1 s or more", printable(text));
  }
  return time;
}

Result<HangLimit> parse_hang_limit(const std::string& text) {
  constexpr const char* kFloorVariable = "STOKER_MIN_HANG_TIMEOUT";
  const std::string word = lower_case(text);
  if (word == "off") {
    return HangLimit(HangLimit::Mode::kOff, {});
  }
  if (word != "auto") {
    STOKER_ASSIGN(const Duration time, parse_hang_time(text));
    return HangLimit(HangLimit::Mode::kFixed, time);
  }
  const Result<Duration> floor =
      parse_hang_time(environment_variable(kFloorVariable).value_or("60"));
  if (!floor) {
    return within(kFloorVariable, floor.error());
  }
  return HangLimit(HangLimit::Mode::kAuto, *floor);
}

Result<int> run_job(const RunOptions& options) {
  STOKER_ASSIGN(const HangLimit hang_limit, parse_hang_limit(options.hang_timeout));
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
  const Path checkpoint_log =
      home.root() / "checkpoint-logs" / command.environment->at("STOKER_RUN_ID");
  command.environment->erase(kCheckpointsVariable);
  if (options.stages_checkpoints) {
    (*command.environment)[kCheckpointsVariable] = checkpoint_log;
  }

  Foreground foreground;
  STOKER_ASSIGN(const JobOutcome outcome,
                supervise(foreground, home,
                          {.command = std::move(command),
                           .name = options.name.empty() ? job::name_of_command(options.command)
                                                        : options.name,
                           .restarts = options.restarts,
                           .keeps_standbys = !options.no_standby,
                           .hang_limit = hang_limit}));
  ::unlink(checkpoint_log.c_str());
  if (!outcome.record.gave_up.empty()) {
    say(fmt::format("stoker: giving up: {}\n", outcome.record.gave_up));
  }
  std::ifstream lines(log_path);
  say(report_run(lines, outcome.record, options.as_json));
  foreground.die_if_interrupted(outcome.status);
  return outcome.status.shell_code();
}

}  // namespace

void add_run_command(Commands& commands) {
  const auto options = std::make_shared<RunOptions>();
  CLI::App& command = commands.add(
      "run", "Run the command after --: cache its compiling, find hangs, and restart it",
      "stoker run --restarts 3 -- python train.py", [options] { return run_job(*options); });
  command.add_option("--restarts", options->restarts, "Start it again if it fails, up to N times")
      ->type_name("N")
      ->check(CLI::Range(0, 1'000'000).description(""));
  command.add_option("--name", options->name, "The job's name; by default, its script's")
      ->type_name("NAME");
  command
      .add_option("--hang-timeout", options->hang_timeout,
                  "How long with no step is a hang; auto also counts other signs of life")
      ->type_name("auto|off|SECONDS")
      ->check([](const std::string& text) {
        return lower_case(text) == "auto" || parse_hang_limit(text)
                   ? ""
                   : "give auto, off, or seconds from 1 up";
      });
  command.add_flag("--no-standby", options->no_standby,
                   "Keep no warm interpreter for each rank, and so restart cold");
  command.add_flag("--checkpoints", options->stages_checkpoints,
                   "Stage the saves of a Trainer, accelerate or Lightning script, and resume it");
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
