#include <CLI/CLI.hpp>
#include <array>
#include <nlohmann/json.hpp>

#include "common/clock.h"
#include "common/text.h"
#include "services/cli/commands.h"
#include "services/cli/sarif.h"
#include "services/client/compile/bundle.h"
#include "services/client/compile/memo.h"
#include "services/client/compile/output_file.h"
#include "services/client/compile/sandbox_warning.h"
#include "stoker/compiler.h"

namespace stoker::cli {
namespace {

using Json = nlohmann::ordered_json;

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

void print_json(const BuildOptions& options, const Result<Artifact>& built,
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

Result<int> build(const BuildOptions& options) {
  for (const std::string& written : {options.output, options.sarif}) {
    if (compile::Stamp::of(written).same_file(compile::Stamp::of(options.request.path))) {
      return fail(Code::kInvalidArgument, "{} is the source; name another file to write", written);
    }
  }
  const Result<Artifact> built = Compiler().build(request_for(options));
  if (const auto home = Home::find()) {
    fmt::print(stderr, "{}", compile::sandbox_warning(*home));
  }
  if (!built && built.error().code != Code::kCompileError) {
    if (options.json) {
      print_json(options, built, {});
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
    print_json(options, built, diagnostics);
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
                                   [options] { return build(*options); });
  command.add_option("file", options->request.path, "The source")->required();
  command.add_option("flags", options->request.options, "More compiler flags, after --");
  command
      .add_option(
          "--target", options->request.target,
          "cpu (a shared object), sm_90 (a cubin), compute_90 (PTX) or sm_80,sm_90 (a bundle)")
      ->check([](const std::string& target) {
        const Status known = compile::check_target(lower_case(target));
        return known ? "" : known.error().message;
      })
      ->capture_default_str();
  command.add_option("-o,--output", options->output, "The file to write")->required();
  command.add_option("-I", options->include_directories, "Look for headers here")
      ->type_name("DIR")
      ->allow_extra_args(false);
  command.add_option("-D", options->macros, "Define a macro")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false);
  command
      .add_option("--name", options->request.name_expressions,
                  "Instantiate a CUDA template, such as 'scale<float>', and print its symbol")
      ->allow_extra_args(false);
  command.add_option("--priority", options->priority, "Its place in the queue")
      ->transform(CLI::IsMember({"low", "normal", "high"}, CLI::ignore_case));
  command.add_option("--sarif", options->sarif,
                     "Write the diagnostics to this file as SARIF 2.1.0");
  command.add_flag("--json", options->json, "Report as JSON");
}

}  // namespace stoker::cli
