#include <CLI/CLI.hpp>
#include <array>

#include "common/clock.h"
#include "common/text.h"
#include "services/cli/commands/commands.h"
#include "services/cli/json.h"
#include "services/cli/progress.h"
#include "services/cli/readings.h"
#include "services/cli/sarif.h"
#include "services/client/compile/output_file.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/compile/memo.h"
#include "services/stack/pool_files.h"
#include "stoker/compiler.h"

namespace stoker::cli {
namespace {

struct BuildOptions {
  BuildRequest request;
  std::vector<std::string> include_directories;
  std::vector<std::string> macros;
  std::string priority = "normal";
  std::string output;
  std::string sarif;
  bool json = false;
};

BuildRequest request_for(const BuildOptions& options) {
  BuildRequest request = options.request;
  request.target = lower_case(request.target);
  for (const std::string& path : options.include_directories) {
    request.options.push_back("-I" + path);
  }
  for (const std::string& macro : options.macros) {
    request.options.push_back("-D" + macro);
  }
  if (options.priority != "normal") {
    request.priority = options.priority == "high" ? BuildPriority::kHigh : BuildPriority::kLow;
  }
  return request;
}

void print_build_as_json(const BuildOptions& options, const Result<Artifact>& built,
                         const std::vector<Diagnostic>& diagnostics) {
  Json report{{"ok", built.ok()}, {"cached", built && built->origin == BuildOrigin::kCache}};
  if (built) {
    constexpr std::array kOrigins{"cache", "pool", "local", "unkeyed"};
    report["origin"] = kOrigins.at(static_cast<std::size_t>(built->origin));
    if (!built->reason.empty()) {
      report["reason"] = built->reason;
    }
    report["output"] = options.output;
    report["bytes"] = built->bytes.size();
    report["compile_seconds"] = built->compile_time.count();
    report["queue_wait_seconds"] = built->queue_wait.count();
    report["lowered_names"] = built->lowered_names;
  } else if (diagnostics.empty()) {
    report["reason"] = built.error().message;
  }
  report["diagnostics"] = Json::array();
  for (const Diagnostic& diagnostic : diagnostics) {
    report["diagnostics"].push_back({{"severity", name_of(diagnostic.severity)},
                                     {"file", diagnostic.file},
                                     {"line", diagnostic.line},
                                     {"column", diagnostic.column},
                                     {"message", diagnostic.message},
                                     {"option", diagnostic.option}});
  }
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_summary(const BuildOptions& options, const Artifact& artifact) {
  const std::string took = to_string(from_seconds(artifact.compile_time.count()));
  if (artifact.origin == BuildOrigin::kCache) {
    fmt::print("{}: from the cache, saving {}\n", options.output, took);
  } else if (artifact.origin == BuildOrigin::kPool) {
    fmt::print("{}: built in {}\n", options.output, took);
  } else {
    fmt::print("{}: built here in {} and not cached: {}\n", options.output, took, artifact.reason);
  }
  for (const auto& [expression, symbol] : artifact.lowered_names) {
    fmt::print("  {} is {}\n", expression, symbol);
  }
}

std::string pool_load() {
  const auto home = Home::find();
  const Reading pool = home ? read_daemon(*home, Daemon::kCompile, 200ms) : Reading();
  const double waiting = pool.sum("stoker_compile_queue_depth");
  return waiting > 0 ? fmt::format("the pool has {} running and {} waiting",
                                   pool.sum("stoker_compile_workers"), waiting)
                     : "";
}

Result<Artifact> build_showing_progress(const BuildRequest& request) {
  const ProgressLine progress("building " + Path(request.path).filename().native(), pool_load);
  return Compiler().build(request);
}

Result<int> build_source(const BuildOptions& options) {
  for (const std::string& written : {options.output, options.sarif}) {
    if (compile::FileStamp::of(written).same_file(compile::FileStamp::of(options.request.path))) {
      return fail(Code::kInvalidArgument, "{} is the source; name another file to write", written);
    }
  }
  const Result<Artifact> built = build_showing_progress(request_for(options));
  if (const auto home = Home::find()) {
    fmt::print(stderr, "{}", compile::sandbox_warning(*home));
  }
  if (!built && built.error().code != Code::kCompileError) {
    if (options.json) {
      print_build_as_json(options, built, {});
    }
    return built.error();
  }
  const std::string& log = built ? built->log : built.error().message;
  fmt::print(stderr, "{}", log);
  const std::vector<Diagnostic> diagnostics = parse_diagnostics(log);
  if (built) {
    STOKER_TRY(compile::write_output(options.output, built->bytes,
                                     lower_case(options.request.target) == "cpu"));
  }
  if (!options.sarif.empty()) {
    STOKER_TRY(compile::write_output(options.sarif, format_sarif(diagnostics, built.ok()), false));
  }
  if (options.json) {
    print_build_as_json(options, built, diagnostics);
  } else if (built) {
    print_summary(options, *built);
  }
  return built ? 0 : 1;
}

}  // namespace

void add_build_command(Commands& commands) {
  const auto options = std::make_shared<BuildOptions>();
  CLI::App& command = commands.add("build", "Build a kernel through the pool and the cache",
                                   "stoker build scale.cpp --target cpu -o scale.so -- -O3",
                                   [options] { return build_source(*options); });
  command.add_option("FILE", options->request.path, "The source")->required();
  command.add_option("FLAGS", options->request.options, "More compiler flags, after --");
  command
      .add_option("--target", options->request.target,
                  "cpu (a shared object), sm_90 (a cubin), compute_90 (PTX),\n"
                  "sm_80,sm_90 (a bundle) or vulkan (SPIR-V)")
      ->check([](const std::string& target) {
        const Status known = compile::check_target(lower_case(target));
        return known ? "" : known.error().message;
      })
      ->type_name("T")
      ->capture_default_str();
  command.add_option("-o,--output", options->output, "The file to write")
      ->type_name("OUT")
      ->required();
  command.add_option("-I", options->include_directories, "Look for headers here")
      ->type_name("DIR")
      ->allow_extra_args(false);
  command.add_option("-D", options->macros, "Define a macro")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false);
  command
      .add_option("--name", options->request.name_expressions,
                  "Instantiate a CUDA template, such as 'scale<float>', and print its symbol")
      ->type_name("EXPRESSION")
      ->allow_extra_args(false);
  command.add_option("--priority", options->priority, "Its place in the queue")
      ->type_name("low|normal|high")
      ->transform(CLI::IsMember({"low", "normal", "high"}, CLI::ignore_case).description(""));
  command
      .add_option("--sarif", options->sarif,
                  "Write the diagnostics as SARIF 2.1.0, whether or not the build succeeds")
      ->type_name("FILE");
  command.add_flag("--json", options->json, "Report as JSON");
  command.parse_complete_callback([options, &command] {
    const std::string_view file = options->request.path;
    if (command.count("--target") == 0 && (file.ends_with(".cu") || file.ends_with(".comp"))) {
      throw CLI::ValidationError(
          fmt::format("{} is not for the CPU; give --target {}", printable(file),
                      file.ends_with(".cu") ? "sm_90 or the like" : "vulkan"));
    }
  });
}

}  // namespace stoker::cli
