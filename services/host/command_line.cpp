#include "services/host/command_line.h"

#include <CLI/CLI.hpp>
#include <array>
#include <iostream>

#include "common/text.h"
#include "common/version.h"

namespace stoker::host {
namespace {

struct Help {
  const char* purpose;
  const char* example;
};

/// The entries are in the order of `Daemon`.
constexpr auto kHelp = std::to_array<Help>({
    {"Keeps compiled kernels and graphs.", "--size-cap 50GiB"},
    {"Builds each kernel once.", "--workers 8"},
    {"Holds checkpoints in memory and writes them out.", "--memory-budget 32GiB"},
    {"Runs kernels where a crash is harmless.", "--launch-timeout 5min"},
});

std::string describe(const CLI::App& app, const CLI::ParseError& problem) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : app.get_options()) {
    flags.push_back(option->get_name());
  }
  for (const std::string& extra : app.remaining()) {
    const std::string word = extra.substr(0, extra.find('='));
    if (const auto near = nearest(word, flags)) {
      return fmt::format(R"(unknown option "{}"; did you mean "{}"?)", printable(word), *near);
    }
  }
  return problem.what();
}

}  // namespace

std::variant<CommandLine, int> parse_command_line(Daemon daemon, const Settings& settings, int argc,
                                                  char** argv) {
  const Help& help = kHelp.at(static_cast<std::size_t>(daemon));
  const std::string program = fmt::format("stoker-{}", name_of(daemon));
  CommandLine line{.config = {.daemon = daemon}};
  std::string file;

  CLI::App app(help.purpose, program);
  app.set_version_flag("--version", fmt::format("{} {}", program, kVersion));
  app.add_option("--config", file, "The config file (default: stoker.toml in $STOKER_HOME)")
      ->type_name("FILE");
  app.add_flag("--check-config", line.check_config, "Check the config and exit");
  app.add_flag("--print-config", line.print_config, "Print the settings in effect and exit");
  app.add_flag("--private", line.is_private)->group("");
  for (const Setting& setting : settings.all()) {
    app.add_option_function<std::string>(
           flag_of(setting.key),
           [&line, &setting](const std::string& text) { line.config.flags[setting.key] = text; },
           setting.help)
        ->type_name("VALUE")
        ->default_str(setting.print())
        ->group(fmt::format("Settings (also under [{}] in the config file)", name_of(daemon)));
  }
  app.footer(fmt::format("Example: {} {}", program, help.example));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& problem) {
    if (problem.get_exit_code() == 0) {
      return app.exit(problem);
    }
    std::cerr << fmt::format("{0}: {1}\n{2}\n`{0} --help` says more.\n", program,
                             describe(app, problem), app.get_footer());
    return 2;
  }
  if (!file.empty()) {
    line.config.file = std::filesystem::absolute(file);
    line.config.file_required = true;
  }
  return line;
}

}  // namespace stoker::host
