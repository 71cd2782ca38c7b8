#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "common/fd.h"
#include "services/stack/home.h"
#include "stoker/stack.h"

namespace stoker::testing {

/// A fresh folder, with a space and an accent in its name, that is removed with all in it.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const Path& path() const { return path_; }
  /// Writes a file, making its folders, and returns its path.
  Path write(const Path& name, std::string_view contents) const;

 private:
  Path path_;
};

/// A private stack of the real daemons, which start on demand and are killed at the end.
class TestStack {
 public:
  /// `config` is the text of its stoker.toml.
  explicit TestStack(std::string_view config = "");
  ~TestStack();

  const Stack& stack() const { return stack_; }
  const Home& home() const { return home_; }

  /// Starts the daemon if need be.
  pid_t pid(Daemon daemon) const;
  /// SIGTERM, and waits.
  void stop(Daemon daemon) const;
  /// SIGKILL, and waits.
  void kill(Daemon daemon) const;
  /// The value of a series such as `stoker_cache_lookups_total{result="hit"}`, over HTTP.
  double metric(Daemon daemon, std::string_view series) const;

 private:
  TempDir folder_;
  Stack stack_;
  Home home_;
};

/// Reads until the other end closes. Throws if that takes a minute.
std::string read_to_end(const Fd& from);

}  // namespace stoker::testing
