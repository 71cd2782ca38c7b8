#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/files/temporary_directory.h"
#include "common/process/subprocess.h"
#include "services/contracts/compile/installation.h"

namespace stoker::compile {

/// All the files that one run of a compiler may see.
struct SandboxView {
  const Installation& toolchain;
  /// The copy of the toolchain that `Sandbox::make_root` made, which becomes the root directory.
  Path root;
  /// The compiler's working directory, which is the only place where it can write.
  Path directory;
  /// Directories that it can read, each by the name that it has inside `directory`.
  std::map<std::string, Path> inputs;
  /// Its environment, apart from the search paths. SOURCE_DATE_EPOCH is invalid on purpose. GCC
  /// then fails on `__DATE__` and `__TIME__`, even where the source hid them from the client's
  /// scan, so no output that depends on the time is cached.
  Environment variables{{"TMPDIR", "."}, {"SOURCE_DATE_EPOCH", "none"}};
  /// Where in `root` a confined compiler starts. By default that is where it sees `directory`.
  Path start = "/job";
};

/// Confines compilers with bubblewrap, so that they have no network, see no other process, and can
/// read no file that their cache key leaves out. An unconfined sandbox has the same interface, but
/// runs compilers as they are. Thread-safe, and cheap to copy.
class Sandbox {
 public:
  /// Finds bubblewrap and tries it once. An error says why it cannot be used on this host.
  static Result<Sandbox> confined(Launcher& launcher);
  static Sandbox unconfined() { return Sandbox({}); }

  bool is_confined() const { return !bubblewrap_.empty(); }

  /// Copies the toolchain's files into a new directory under `parent`, so that an upgrade cannot
  /// change them during a build. If unconfined, it leaves the directory empty.
  Result<TemporaryDirectory> make_root(const Installation& toolchain, const Path& parent) const;

  /// Whether a root from `make_root` still has every file. Always true if unconfined.
  bool is_complete(const Path& root, const Installation& toolchain) const;

  /// The path at which a compiler sees its working directory, whose path on this host is
  /// `directory`.
  Path inner_directory(const Path& directory) const { return is_confined() ? "/job" : directory; }

  /// Returns the command that runs `arguments` with only `view` visible, and a minimal environment.
  /// If unconfined, it links the view's inputs into the working directory instead.
  Result<Command> wrap(const SandboxView& view, const std::vector<std::string>& arguments) const;

 private:
  explicit Sandbox(Path bubblewrap) : bubblewrap_(std::move(bubblewrap)) {}
  std::vector<std::string> preamble() const;

  Path bubblewrap_;
};

}  // namespace stoker::compile
