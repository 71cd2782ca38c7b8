#pragma once

#include <functional>
#include <string>
#include <vector>

#include "services/client/compile/directives.h"
#include "services/contracts/compile/build_spec.h"
#include "services/contracts/compile/memo.h"

namespace stoker::compile {

/// The starting points from which to find a source's headers. Paths must have been through
/// `normalise`, and relative ones start at `directory`.
struct HeaderQuery {
  Path directory;
  /// The include path. Its order does not matter, because a header is taken from every directory
  /// that has one of that name.
  std::vector<std::string> search_directories;
  /// Files that are known by their paths, such as the source itself.
  std::vector<std::string> files;
  /// Headers that are known by name, and have to be searched for.
  std::vector<HeaderName> names;
  /// The path of the source that includes `names`, if it travels in the spec and not among the
  /// headers.
  std::string inline_source;
  /// Directories whose headers are trusted to use `#include MACRO` only for each other, as CUDA's
  /// do. If a header is missed that way, the pool's build fails for lack of it; it is never
  /// silently wrong.
  std::vector<std::string> self_contained;
  /// True if the compiler takes two files with equal contents for one, as Clang does in the pool's
  /// tree, where they are hard links.
  bool merges_equal_files = false;
  /// True if folders may be moved; see moved_folders.h.
  bool moves_folders = false;
  /// The toolchain's own directories, which are never moved.
  std::vector<std::string> standard_directories;
  /// Runs the real preprocessor, and returns the files that it read. It is called only if a header
  /// has `#include MACRO` or something uncacheable, to learn what is really used. If it is empty,
  /// such a header makes the build uncacheable.
  std::function<Result<std::vector<std::string>>()> preprocess;
};

struct HeaderClosure {
  std::string packed_manifest;
  /// The requester's path for each `moved_folder` in the manifest.
  std::vector<std::string> moved_folders;
};

/// Finds every file that preprocessing could read, whichever way its conditionals go. A compiler
/// that sees only these files finds the same headers as it would on this host, and misses the same
/// ones. `Unsupported` if a file that is used depends on something else, such as the time.
Result<HeaderClosure> header_closure(const HeaderQuery& query, const Memo& memo);

}  // namespace stoker::compile
