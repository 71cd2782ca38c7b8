#pragma once

#include <set>
#include <string>
#include <vector>

#include "services/client/compile/header_closure.h"

/// Build tools name a project's files by absolute paths, which differ from checkout to checkout.
/// So the pool's tree has each of the project's folders under a number, and the cache key does not
/// hold its path. Installed headers stay where they are.
namespace stoker::compile {

/// Whether the path is inside one of the directories.
bool is_under_any(const std::string& path, const std::vector<std::string>& directories);

/// Chooses the folders to move, in an order that is the same in every checkout. `entered` has each
/// directory in which a search for a header starts, or to which it climbs. Only the outermost of
/// those are moved, each with all that is inside it, so no search leads into one or out of one.
std::vector<std::string> choose_moved_folders(const HeaderQuery& query,
                                              const std::set<std::string>& entered);

/// Returns where a `tree_path` is once these folders have been moved.
std::string place_after_moving(const std::string& place, const std::vector<std::string>& folders);

}  // namespace stoker::compile
