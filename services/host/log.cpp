#include "services/host/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <array>

#include "common/text.h"

namespace stoker::log {

void start(const std::string& program) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt(program));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %n %l: %v", spdlog::pattern_time_type::utc);
}

void set_level(const std::string& name) { spdlog::set_level(spdlog::level::from_str(name)); }

void write(Level level, fmt::string_view format, fmt::format_args args) {
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                               spdlog::level::err};
  const auto severity = kLevels.at(static_cast<std::size_t>(level));
  if (spdlog::should_log(severity)) {
    spdlog::log(severity, printable(fmt::vformat(format, args)));
  }
}

}  // namespace stoker::log
