#include "services/client/device/source_line.h"

#include "common/files/temporary_directory.h"
#include "common/process/subprocess.h"
#include "common/text.h"

namespace stoker::agent {
namespace {

constexpr Duration kLongestLineLookup = 5s;

/// Whether a place is in the standard library or the compiler's own headers.
bool is_system_place(std::string_view place) {
  return place.starts_with("/usr/include/") || place.starts_with("/usr/lib/") ||
         place.find("/include/c++/") != std::string_view::npos;
}

}  // namespace

std::optional<std::string> find_source_line(std::string_view binary,
                                            std::span<const uint64_t> frames) {
  if (frames.empty()) {
    return std::nullopt;
  }
  const auto folder = TemporaryDirectory::create();
  if (!folder || !folder->write("kernel.so", binary)) {
    return std::nullopt;
  }
  Command command{.arguments = {"addr2line", "--inlines", "--exe", folder->path() / "kernel.so"}};
  for (const uint64_t address : frames) {
    command.arguments.push_back(fmt::format("{:#x}", address));
  }
  const auto found =
      capture(local_launcher(), std::move(command), Deadline::after(kLongestLineLookup));
  for (std::string_view place : split(found ? std::string_view(found->out) : "", '\n')) {
    place = place.substr(0, place.rfind(" (discriminator "));
    const bool has_line = !place.empty() && !place.ends_with(":0") && !place.ends_with(":?");
    if (has_line && !is_system_place(place)) {
      // A kernel is built in a temporary folder, so only the file's name means anything.
      return printable(place.substr(place.rfind('/') + 1));
    }
  }
  return std::nullopt;
}

}  // namespace stoker::agent
