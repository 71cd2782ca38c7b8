#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/files/file_system.h"
#include "services/rpc/endpoint.h"

namespace stoker {

enum class Daemon : std::uint8_t { kCache, kCompile, kStager, kAgent };

/// Each one depends only on those before it.
inline constexpr std::array kDaemons{Daemon::kCache, Daemon::kCompile, Daemon::kStager,
                                     Daemon::kAgent};

/// "cache", "compile", "stager" or "agent": its config section, and its program after "stoker-".
std::string_view name_of(Daemon daemon);

/// The home of the daemons that an operator runs for a whole host.
inline constexpr const char* kSystemHome = "/etc/stoker";

/// The folder of a stack. All but the config and the keys is kept per host, since homes are often
/// on NFS. The system's keeps the rest under /run/stoker and /var/lib/stoker.
class Home {
 public:
  /// The default, as `Stack::home` describes, if `root` is empty. Creates nothing.
  static Result<Home> find(const Path& root = {});

  /// Makes this host's folders, for their owner alone.
  Status create() const;
  /// Makes what a daemon needs in order to listen.
  Status create_for(Daemon daemon) const;

  bool is_system() const { return root_.lexically_normal() / "" == Path(kSystemHome) / ""; }
  /// Whether clients are sent to the system's daemon. Those of the default home are, wherever its
  /// folder is open to them. The folder outlasts a restart, so that none starts a private one then.
  bool uses_system(Daemon daemon) const;

  /// Absolute.
  const Path& root() const { return root_; }
  Path config_file() const { return root_ / "stoker.toml"; }
  Path identity_file() const { return root_ / "identity"; }
  /// Where a daemon, or its clients, keep what lasts. Whoever uses it creates it.
  Path data_directory(Daemon daemon) const;
  Path log_file(Daemon daemon) const;
  /// Its directory also holds other small files that mean nothing after a reboot.
  rpc::Endpoint endpoint(Daemon daemon) const;
  /// Of every daemon that may be reading this home's config, each user's stager included.
  std::vector<rpc::Endpoint> readers() const;

 private:
  Path root_;
  Path host_;
  bool is_default_ = false;
};

}  // namespace stoker
