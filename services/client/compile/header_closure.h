#pragma once

#include <functional>
#include <string>
#include <vector>

#include "services/client/compile/directives.h"
#include "services/contracts/compile/build_spec.h"
#include "services/contracts/compile/memo.h"

namespace stoker::compile {

/// Where a translation unit starts. Paths are normalised, and relative ones start at `directory`.
struct HeaderQuery {
  Path directory;
  /// In any order: the closure has a header from every directory that holds one of its name.
  std::vector<std::string> search_directories;
  std::vector<std::string> files;
  std::vector<HeaderName> names;
  /// The source that has `names`, if it is not to be in the closure itself.
  std::string inline_source;
  /// Directories whose headers use `#include MACRO` only for others of their own. Should one of
  /// those be left out, the build fails for want of it.
  std::vector<std::string> self_contained;
  /// Runs the real preprocessor and returns the files that it read. Called only when reading the
  /// text cannot settle the matter. May be empty.
  std::function<Result<std::vector<std::string>>()> preprocess;
};

/// Every file that preprocessing could find, whichever way its conditionals go, as a packed
/// manifest. A compiler that sees just these files finds what it would on this host, and fails to
/// find the same. `Unsupported` if a file that is used depends on something else, such as the time.
Result<std::string> header_closure(const HeaderQuery& query, const Memo& memo);

}  // namespace stoker::compile
