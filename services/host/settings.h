#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/files/file_system.h"

namespace stoker::host {

/// One key of a daemon's config section. In `[cache]`, the key `size_cap` is also the flag
/// `--size-cap` and the variable STOKER_CACHE_SIZE_CAP.
struct Setting {
  std::string key;
  std::string help;
  /// Checks a value, and returns a function that puts it in effect. Splitting the two lets a reload
  /// apply every value or none.
  std::function<Result<std::function<void()>>(const std::string&)> parse;
  /// Puts the default back.
  std::function<void()> reset;
  /// Returns the value in effect, as TOML.
  std::function<std::string()> print;
  /// Whether a change takes a restart, and not only SIGHUP.
  bool start_only = false;
};

/// The config keys that a daemon reads, each bound to a variable that must outlive this. The value
/// that a variable has when it is added is its default. Variables are written on the loop's thread,
/// before `Service::start` and before each `Service::reload`.
class Settings {
 public:
  void add(std::string key, bool& value, std::string help);
  void add(std::string key, std::int64_t& value, std::int64_t least, std::int64_t most,
           std::string help);
  void add(std::string key, Bytes& value, std::string help);
  void add(std::string key, Bytes& value, Bytes least, std::string help);
  void add(std::string key, Duration& value, std::string help);
  void add(std::string key, Duration& value, Duration least, Duration most, std::string help);
  void add(std::string key, std::string& value, std::string help);
  /// Adds a key that takes one of `choices`. They are in lower case, and users may write any case.
  void add(std::string key, std::string& value, std::vector<std::string> choices, std::string help);
  /// Adds a key that is empty or passes `check`. White space around the value is dropped.
  void add_checked(std::string key, std::string& value, Status (*check)(std::string_view),
                   std::string help);
  /// Adds a key that is HOST:PORT or empty.
  void add_address(std::string key, std::string& value, std::string help);
  /// Adds a key that is an absolute path or empty.
  void add(std::string key, Path& value, std::string help);

  /// Marks keys, which have already been added, as ones that the daemon reads only when it starts.
  void mark_start_only(const std::vector<std::string>& keys);

  const std::vector<Setting>& all() const { return settings_; }

 private:
  std::vector<Setting> settings_;
};

}  // namespace stoker::host
