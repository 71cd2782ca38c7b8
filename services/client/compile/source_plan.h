#pragma once

#include <string>
#include <vector>

#include "services/client/compile/build_plan.h"
#include "services/client/compile/cxx_command.h"
#include "services/contracts/compile/installation.h"

/// The part of planning that GCC, Clang and nvcc share: a source, its headers and its paths.
namespace stoker::compile {

/// The plan for a compiler's command, with what is needed to write its output files afterwards.
struct CxxPlan {
  BuildPlan plan;
  CxxCommand command;
  /// The headers for -MMD. It is empty unless the command has that.
  InputManifest user_headers;

  /// Returns the dependency file that the command's -MD would write. Unlike GCC's, it lists every
  /// header that could be read, including those in branches of an `#if` that were not taken.
  std::string depfile() const;
};

/// Refuses a command if a variable changes what GCC runs, reads or writes in a way that the cache
/// key does not cover, if a file would hide GCC's implicit header, or if its output is one of its
/// inputs.
Status check_gcc_command(const Requester& requester, const CxxCommand& command);

/// Completes a plan whose command, toolchain, language and flags are set. An error says why the
/// build cannot be cached. The arguments of the constructor must outlive it.
class SourcePlanner {
 public:
  /// `gcc` is the GCC or Clang that preprocesses the source.
  SourcePlanner(const Requester& requester, const Installation& gcc, CxxPlan& cxx);

  /// Returns the flags by which `gcc` searches the build's directories, and no others.
  std::vector<std::string> search_flags() const;
  /// Whether the real compiler would include `kPredefiningHeader`.
  bool has_predefining_header() const;
  /// Whether the command asks for debug information in which placeholders cannot stand for paths.
  bool needs_real_debug_paths() const;
  /// Adds a header that the compiler includes by itself.
  void add_implicit_header(const std::string& name) { query_.names.push_back({name}); }
  /// Marks one of the command's directories as nvcc's own. See `HeaderQuery::self_contained`.
  void mark_as_toolkits(const std::string& directory);

  /// Adds the source and the search directories. `preprocessor` lists the source's headers when
  /// given -M and its name. With `in_place`, the build gets the requester's own paths.
  Status add_source(std::vector<std::string> preprocessor, bool in_place);
  /// Finds the headers. Any link must have been planned by now.
  Status finish();

 private:
  void find_search_directories();
  Status choose_paths(const Directives& directives, bool in_place);
  Status find_user_headers();
  /// The absolute path of the folder that the source is in.
  std::string source_folder() const;

  const Requester& requester_;
  const Installation& gcc_;
  CxxPlan& cxx_;
  HeaderQuery query_;
  /// Every directory that the compiler would search: the command's, the environment's and its own.
  std::vector<IncludeDirectory> directories_;
};

}  // namespace stoker::compile
