#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "services/client/compile/directives.h"
#include "services/client/compile/header_closure.h"
#include "services/client/compile/linker_view.h"
#include "services/contracts/compile/build_spec.h"
#include "services/contracts/compile/debug_folders.h"

namespace stoker::compile {

/// A build as its requester sees it: the spec, which goes to the pool, and where on this host each
/// input is, in case the pool asks for it.
///
/// To make one, set `directory` and the spec's toolchain and flags, call the `add_` functions with
/// one `HeaderQuery`, and then call `finish`. An error from any of them says why the build cannot
/// be cached.
struct BuildPlan {
  BuildSpec spec;
  /// The manifests whose digests are in the spec.
  InputManifest headers;
  InputManifest libraries;
  /// The requester's working directory, where relative paths start.
  Path directory;
  /// The source's path as it was given, up to and including its last slash.
  std::string source_prefix;
  /// The requester's path for each `moved_folder` among the headers.
  std::vector<std::string> moved_folders;
  /// What to write over the placeholders in the output's debug information.
  DebugFolders debug_folders;
  /// The entries of `libraries` that are uploaded as their `linker_view`, by digest.
  std::map<Digest, LinkedFile> library_files;
  /// The entries of `libraries` that are uploaded whole, by digest.
  std::map<Digest, Path> whole_files;

  /// Adds the source, notes in `query` what it includes, and returns its directives. Normally the
  /// source is inline: its text goes in the spec, so its directory is not in the cache key. If it
  /// may include a file beside it, it goes among the headers instead, as it does unless
  /// `may_inline`.
  Result<Directives> add_source(const std::string& path, HeaderQuery& query,
                                bool may_inline = true);
  /// Adds a directory of headers to the spec's flags and to `query`. `flag` is "-I" or the like,
  /// and `path` must have been through `normalise`.
  Status add_include_directory(const std::string& flag, const std::string& path,
                               HeaderQuery& query);
  /// Adds the header of an `-include`. As in GCC, it is looked for in `directory` first.
  Status add_forced_include(const std::string& name, HeaderQuery& query);
  /// Finds all the headers, and puts the digests of both manifests in the spec. `libraries` must be
  /// complete by now.
  Status finish(const HeaderQuery& query, const Memo& memo);

  /// Reads the inputs with these digests, which the pool lacks, and passes the contents of each to
  /// `take`.
  Status read_inputs(const std::vector<Digest>& digests,
                     const std::function<Status(std::string)>& take) const;
  /// Rewrites the workspace's paths in a compiler's log as the requester's own.
  std::string with_requester_paths(std::string_view log) const;
};

}  // namespace stoker::compile
