#include "services/host/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <array>
#include <mutex>

#include "common/text.h"
#include "services/stack/log_file.h"

namespace stoker::log {
namespace {

/// How much is logged between checks of the file's size.
constexpr Bytes kCheckedEvery = kibibytes(256);

/// Moves the log to a new file when the old one is full. Thread-safe.
class Rotation {
 public:
  /// It is never destroyed, since threads may log while the process exits.
  static Rotation& instance() {
    static auto* const rotation = new Rotation;
    return *rotation;
  }

  void set_path(const Path& path) {
    const std::scoped_lock lock(mutex_);
    path_ = path;
  }

  void count(Bytes logged) {
    const std::scoped_lock lock(mutex_);
    unchecked_ += logged;
    if (path_.empty() || unchecked_ < kCheckedEvery) {
      return;
    }
    unchecked_ = {};
    // The file is opened again even if it is not full, since a daemon that is handing over to its
    // successor shares the log, and either may have rotated it.
    if (const Result<Fd> file = open_log(path_)) {
      ::dup2(file->get(), STDOUT_FILENO);
      ::dup2(file->get(), STDERR_FILENO);
    }
  }

 private:
  std::mutex mutex_;
  Path path_;
  Bytes unchecked_;
};

}  // namespace

void start(const std::string& program) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt(program));
  spdlog::set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %n %l: %v", spdlog::pattern_time_type::utc);
}

void rotate_as(const Path& path) { Rotation::instance().set_path(path); }

void set_level(const std::string& name) { spdlog::set_level(spdlog::level::from_str(name)); }

void write(Level level, fmt::string_view format, fmt::format_args args) {
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                               spdlog::level::err};
  const auto severity = kLevels.at(static_cast<std::size_t>(level));
  if (spdlog::should_log(severity)) {
    const std::string entry = printable(fmt::vformat(format, args));
    spdlog::log(severity, entry);
    Rotation::instance().count(Bytes{entry.size()});
  }
}

}  // namespace stoker::log
