#include "services/stack/installed_program.h"

#include <fmt/format.h>
#include <sys/stat.h>

namespace stoker {
namespace {

constexpr std::string_view kProgramTag = "stoker-program-1\n";

/// Returns an empty text if there is no such file, and nothing if that cannot be told.
std::optional<std::string> stamp_of(const Path& program) {
  struct stat status{};
  if (::stat(program.c_str(), &status) == 0) {
    return fmt::format("{} {} {}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                       status.st_mtim.tv_nsec);
  }
  if (errno == ENOENT || errno == ENOTDIR || errno == ESTALE) {
    return "";
  }
  return std::nullopt;
}

}  // namespace

InstalledProgram InstalledProgram::own() {
  InstalledProgram program;
  std::error_code ignored;
  program.path_ = std::filesystem::read_symlink("/proc/self/exe", ignored);
  program.stamp_ = stamp_of(program.path_).value_or("");
  return program;
}

std::optional<InstalledProgram> InstalledProgram::parse(std::string_view text) {
  const std::size_t end = text.find('\n', kProgramTag.size());
  if (!text.starts_with(kProgramTag) || end == std::string_view::npos) {
    return std::nullopt;
  }
  InstalledProgram program;
  program.stamp_ = text.substr(kProgramTag.size(), end - kProgramTag.size());
  program.path_ = text.substr(end + 1);
  return program;
}

std::string InstalledProgram::to_text() const {
  return fmt::format("{}{}\n{}", kProgramTag, stamp_, path_.native());
}

bool InstalledProgram::has_changed() const { return stamp_of(path_).value_or(stamp_) != stamp_; }

}  // namespace stoker
