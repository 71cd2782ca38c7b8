#pragma once

#include <set>
#include <string>
#include <vector>

#include "common/process/subprocess.h"
#include "services/contracts/compile/build_spec.h"
#include "services/contracts/compile/memo.h"

namespace stoker::compile {

/// What planning needs to know about the process that asks for a build.
struct Requester {
  Launcher& launcher;
  Memo memo;
  Environment environment;
  /// Its working directory.
  Path directory;

  /// Returns an environment variable, or an empty string if it is not set.
  std::string variable(const std::string& name) const {
    const auto found = environment.find(name);
    return found == environment.end() ? "" : found->second;
  }
};

/// A toolchain as it is installed on this host.
struct Installation {
  ToolchainName name;
  /// The program that a build runs.
  std::string driver;
  /// Every file that its programs need, apart from headers. The sandbox gets a copy of each.
  std::vector<std::string> files;
  /// Directories that it also needs, but that are too large to copy. The sandbox mounts them
  /// read-only.
  std::vector<std::string> directories;
  /// The directories that it searches for headers by default.
  std::vector<std::string> include_directories;
  /// For GCC and Clang, those that it searches in C. For nvcc, those that it gives as -isystem,
  /// where the first list has its -I.
  std::vector<std::string> other_include_directories;
};

/// Runs a short command, such as `gcc -print-search-dirs`, and returns its standard output followed
/// by its standard error. `Unsupported` if it exits with an error.
Result<std::string> query_program(Launcher& launcher, Command command);

/// Returns the shared libraries that a program loads, including the loader. If it opens the library
/// `plugin` at run time, those that the plugin needs are included too.
Result<std::vector<std::string>> libraries_of(Launcher& launcher, const std::string& program,
                                              const std::string& plugin = "");

/// Adds a program and the libraries that it loads to `files`. `Unsupported` if it is a script.
Status add_program_files(Launcher& launcher, const std::string& program,
                         std::set<std::string>& files);

/// Gives an installation these files, and their digest. That covers their names but not their
/// directories, so a toolchain has the same digest wherever it is installed.
Status set_files(Installation& installation, const std::set<std::string>& files,
                 FileDependencies& dependencies);

/// Completes an installation whose name and driver are set. `identify` fills in the digest, the
/// files and the directories. It is slow, so it runs only if something that it watched last time
/// has changed.
Result<Installation> memoize_installation(
    const Memo& memo, Installation installation,
    const std::function<Status(Installation&, FileDependencies&)>& identify);

}  // namespace stoker::compile
