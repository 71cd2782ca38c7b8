#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "services/client/compile/directives.h"
#include "services/client/compile/header_closure.h"
#include "services/contracts/compile/build_spec.h"

namespace stoker::compile {

/// A build, and what only its requester knows: where its inputs are.
struct Plan {
  BuildSpec spec;
  Manifest headers;
  Manifest libraries;
  /// Where relative paths start.
  Path directory;
  /// The source's path as it was given, up to its last slash.
  std::string source_prefix;
  /// The files whose `linker_view`s are in `libraries`.
  std::map<Digest, Path> library_files;
  /// The files that are in `libraries` as they are.
  std::map<Digest, Path> whole_files;

  /// Reads the source, puts it in the build, and notes in `query` what it includes. It stands
  /// alone, apart from the headers, unless it includes a file beside it. Returns what it found in
  /// it.
  Result<Directives> add_source(const std::string& path, HeaderQuery& query);
  /// Adds a directory of headers to the spec's flags and to `query`. `flag` is "-I" or the like,
  /// and
  /// `path` must have been through `normalise`.
  Status add_include_directory(const std::string& flag, const std::string& path,
                               HeaderQuery& query);
  /// Adds a forced include, which is looked for in `directory` first.
  Status add_forced_include(const std::string& name, HeaderQuery& query);
  /// Fills in both manifests of the build, once `libraries` is whole.
  Status finish(const HeaderQuery& query, const Memo& memo);

  /// Calls `take` with the contents of each of these inputs.
  Status read_inputs(const std::vector<Digest>& digests,
                     const std::function<Status(std::string)>& take) const;
  /// A build's log with the requester's paths in it.
  std::string with_requester_paths(std::string_view log) const;
};

}  // namespace stoker::compile
