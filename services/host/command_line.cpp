#include "services/host/command_line.h"

#include <CLI/CLI.hpp>
#include <array>

#include "common/version.h"

namespace stoker::host {

std::variant<CommandLine, int> parse_command_line(Daemon daemon, const Settings& settings, int argc,
                                                  char** argv) {
  constexpr std::array kPurposes{"Keeps compiled kernels and graphs.", "Builds each kernel once.",
                                 "Holds checkpoints in memory and writes them out.",
                                 "Runs kernels where a crash is harmless."};
  const std::string program = fmt::format("stoker-{}", name_of(daemon));
  CommandLine line{.config = {.daemon = daemon}};
  std::string file;

  CLI::App app(kPurposes.at(static_cast<std::size_t>(daemon)), program);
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
  app.footer(fmt::format("Example: {} --log-level debug", program));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& problem) {
    return app.exit(problem) == 0 ? 0 : 2;
  }
  if (!file.empty()) {
    line.config.file = std::filesystem::absolute(file);
    line.config.file_required = true;
  }
  return line;
}

}  // namespace stoker::host
