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
  /// Checks a value, and returns what would put it in effect.
  std::function<Result<std::function<void()>>(const std::string&)> parse;
  /// Puts the default back.
  std::function<void()> reset;
  /// The value in effect, as TOML.
  std::function<std::string()> print;
  /// Whether a change takes a restart, and not only SIGHUP.
  bool start_only = false;
};

/// The keys that a daemon reads. Each variable's value when it is added is its default. Variables
/// are written on the loop's thread, before `start` and before each `reload`.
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
  /// One of `choices`, which are in lower case; users may write any case.
  void add(std::string key, std::string& value, std::vector<std::string> choices, std::string help);
  /// Empty, or what `check` accepts, without the white space around it.
  void add_checked(std::string key, std::string& value, Status (*check)(std::string_view),
                   std::string help);
  /// HOST:PORT, or empty.
  void add_address(std::string key, std::string& value, std::string help);
  /// An absolute path, or empty.
  void add(std::string key, Path& value, std::string help);

  /// Says of keys already added that the daemon reads them only at its start.
  void mark_start_only(const std::vector<std::string>& keys);

  const std::vector<Setting>& all() const { return settings_; }

 private:
  std::vector<Setting> settings_;
};

}  // namespace stoker::host
