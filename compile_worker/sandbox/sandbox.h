#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/files/temporary_directory.h"
#include "common/process/subprocess.h"
#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// All that a compiler may see.
struct SandboxView {
  const Installation& toolchain;
  /// From `Sandbox::make_root`.
  Path root;
  /// Where it runs, and the only place where it can write.
  Path directory;
  /// Directories that it can read, by their names in that one.
  std::map<std::string, Path> inputs;
};

/// Confines compilers with bubblewrap: no network, no other process, and no file outside their
/// view. Without bubblewrap it runs them as they are. Thread-safe.
class Sandbox {
 public:
  /// An error says why bubblewrap cannot be used here.
  static Result<Sandbox> confined(Launcher& launcher);
  static Sandbox unconfined() { return Sandbox({}); }

  bool is_confined() const { return !bubblewrap_.empty(); }

  /// A private copy of the toolchain's `files`, which no upgrade can change under a build.
  Result<TemporaryDirectory> make_root(const Installation& toolchain, const Path& parent) const;

  /// Whether such a copy still has every file.
  bool is_complete(const Path& root, const Installation& toolchain) const;

  /// The path by which a compiler knows `view.directory`.
  Path inner_directory(const Path& directory) const { return is_confined() ? "/job" : directory; }

  Result<Command> wrap(const SandboxView& view, const std::vector<std::string>& arguments) const;

 private:
  explicit Sandbox(Path bubblewrap) : bubblewrap_(std::move(bubblewrap)) {}
  std::vector<std::string> preamble() const;

  Path bubblewrap_;
};

}  // namespace stoker::compile
