#pragma once

#include <string>
#include <vector>

#include "common/process/subprocess.h"
#include "services/contracts/compile/build_spec.h"
#include "services/contracts/compile/memo.h"

namespace stoker::compile {

/// What planning a build reads of the process that asks for it.
struct Requester {
  Launcher& launcher;
  Memo memo;
  Environment environment;
  Path directory;

  /// Empty if unset.
  std::string variable(const std::string& name) const {
    const auto found = environment.find(name);
    return found == environment.end() ? "" : found->second;
  }
};

/// A toolchain as it lies on this host.
struct Installation {
  ToolchainName name;
  /// The program that a build runs.
  std::string driver;
  /// Every file that its programs need, headers aside. A sandbox shows these and no others.
  std::vector<std::string> files;
  /// Trees that it needs too, and that are too large for a sandbox to copy.
  std::vector<std::string> directories;
  std::vector<std::string> include_directories;
};

/// Runs a program that only reports on itself, and returns all that it prints.
Result<std::string> query_program(Launcher& launcher, Command command);

/// The shared libraries that a program loads, the loader among them, and those of a `plugin`.
Result<std::vector<std::string>> libraries_of(Launcher& launcher, const std::string& program,
                                              const std::string& plugin = "");

/// `identify` fills in the files, the directories and the digest, and its answer is kept
/// until one of the files changes.
Result<Installation> memoize_installation(
    const Memo& memo, Installation installation,
    const std::function<Status(Installation&, FileDependencies&)>& identify);

}  // namespace stoker::compile
