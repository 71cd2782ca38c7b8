#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "common/file_system.h"
#include "services/rpc/endpoint.h"

namespace stoker {

enum class Daemon : std::uint8_t { kCache, kCompile, kStager, kAgent };

/// Each one depends only on those before it.
inline constexpr std::array kDaemons{Daemon::kCache, Daemon::kCompile, Daemon::kStager,
                                     Daemon::kAgent};

/// "cache", "compile", "stager" or "agent": its config section, and its program after "stoker-".
std::string_view name_of(Daemon daemon);

/// The folder of a private stack. All but the config is kept per host, since homes are often on
/// NFS.
class Home {
 public:
  /// The default, as `Stack::home` describes, if `root` is empty. Creates nothing.
  static Result<Home> find(const Path& root = {});

  /// Makes this host's folders, for their owner alone.
  Status create() const;

  /// Absolute.
  const Path& root() const { return root_; }
  Path config_file() const { return root_ / "stoker.toml"; }
  /// Sockets, locks and other small files that mean nothing after a reboot.
  Path run_directory() const { return host_ / "run"; }
  /// Where a daemon, or its clients, keep what lasts. Whoever uses it creates it.
  Path data_directory(Daemon daemon) const { return host_ / name_of(daemon); }
  Path log_file(Daemon daemon) const;
  rpc::Endpoint endpoint(Daemon daemon) const;

 private:
  Path root_;
  Path host_;
};

}  // namespace stoker
