#include "services/client/compile/moved_folders.h"

#include <algorithm>
#include <limits>

#include "services/contracts/compile/debug_folders.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kMostMoved = std::numeric_limits<decltype(BuildSpec::moved_folders)>::max();

bool is_at_or_under(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

std::string outermost(const Path& path, const std::set<std::string>& entered) {
  Path folder;
  for (const Path& step : path) {
    folder /= step;
    if (entered.contains(folder.native())) {
      break;
    }
  }
  return folder;
}

}  // namespace

bool is_under_any(const std::string& path, const std::vector<std::string>& directories) {
  return std::ranges::any_of(
      directories, [&](const auto& directory) { return is_at_or_under(path, directory); });
}

std::vector<std::string> choose_moved_folders(const HeaderQuery& query,
                                              const std::set<std::string>& entered) {
  std::vector<std::string> folders;
  for (const auto* paths : {&query.files, &query.search_directories}) {
    for (const std::string& path : *paths) {
      if (!path.starts_with('/') || folders.size() == kMostMoved) {
        continue;
      }
      std::string folder = outermost(path, entered);
      if (folder != "/" && folder.size() <= kPlaceholderSize && !is_installed(folder + '/') &&
          !is_under_any(folder, query.standard_directories) && !is_under_any(folder, folders)) {
        folders.push_back(std::move(folder));
      }
    }
  }
  return folders;
}

std::string place_after_moving(const std::string& place, const std::vector<std::string>& folders) {
  if (place.starts_with("a/")) {
    const std::string_view path = std::string_view(place).substr(1);
    for (std::size_t number = 0; number < folders.size(); ++number) {
      if (is_at_or_under(path, folders[number])) {
        return moved_folder(number).append(
            path.substr(std::min(folders[number].size() + 1, path.size())));
      }
    }
  }
  return place;
}

}  // namespace stoker::compile
