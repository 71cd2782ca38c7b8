#include <CLI/CLI.hpp>

#include "services/cli/commands/commands.h"
#include "services/cli/doctor.h"
#include "services/cli/jobs.h"
#include "services/cli/top.h"
#include "services/cli/trace.h"

namespace stoker::cli {
namespace {

/// Checks a number of seconds. `CLI::Range` would let NaN through.
std::string check_seconds(const std::string& text) {
  const double seconds = std::strtod(text.c_str(), nullptr);
  return seconds >= 0.1 && seconds <= 86400 ? "" : "give seconds, from 0.1 to 86400";
}

}  // namespace

void add_watch_commands(Commands& commands) {
  const auto as_json = std::make_shared<bool>(false);
  commands
      .add("doctor", "Find what silently costs speed or safety; exits with 1 if anything does",
           "stoker doctor", [as_json] { return doctor(*as_json); })
      .add_flag("--json", *as_json, "Report as JSON");

  const auto job_name = std::make_shared<std::optional<std::string>>();
  CLI::App& listing = commands.add(
      "jobs", "List this host's jobs, live and past", "stoker jobs", [as_json, job_name] {
        return *job_name ? show_job(**job_name, *as_json) : list_jobs(*as_json);
      });
  listing.add_flag("--json", *as_json, "Report as JSON");
  // CLI11 runs a command's callback after that of its subcommand, so `jobs` acts for both.
  CLI::App& showing = commands.add("show", "Show a job's attempts, and where their seconds went",
                                   "stoker jobs show train", {}, &listing);
  showing
      .add_option_function<std::string>(
          "NAME", [job_name](const std::string& name) { *job_name = name; },
          "A name, for the newest job that has it, or an id")
      ->required();
  showing.add_flag("--json", *as_json, "Report as JSON");

  const auto view = std::make_shared<TopOptions>();
  CLI::App& watching = commands.add("top", "Watch the jobs and the daemons, live",
                                    "stoker top --interval 5", [view] { return top(*view); });
  watching.add_option("--interval", view->interval, "Seconds between screens; 1 by default")
      ->type_name("SECONDS")
      ->check(check_seconds);
  watching.add_flag("--once", view->once, "Print one screen");
  watching.add_flag("--json", view->as_json, "Report once, as JSON");

  const auto recording = std::make_shared<TraceOptions>();
  recording->command = commands.trailing();
  CLI::App& tracing = commands.add(
      "trace", "Record a timeline for Perfetto: of the command after --, or of whatever is running",
      "stoker trace -o step.json -- stoker run -- python train.py",
      [recording] { return trace(*recording); });
  tracing.add_option("-o,--output", recording->output, "The file to write")
      ->type_name("FILE")
      ->capture_default_str();
  tracing
      .add_option("--seconds", recording->seconds, "With no command: how long, if not until Ctrl-C")
      ->type_name("N")
      ->check(check_seconds);
  tracing.allow_extras();
  tracing.parse_complete_callback([recording, &tracing] {
    if (const auto extras = tracing.remaining(); !extras.empty()) {
      throw CLI::ValidationError(extras.front(), "not expected; a command goes after --");
    }
    if (recording->seconds && !recording->command.empty()) {
      throw CLI::ValidationError("give --seconds or a command, not both");
    }
  });
}

}  // namespace stoker::cli
