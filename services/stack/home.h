#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/files/file_system.h"
#include "services/rpc/endpoint.h"

namespace stoker {

enum class Daemon : std::uint8_t { kCache, kCompile, kStager, kAgent };

/// The daemons in the order in which they can start: each depends only on those before it.
inline constexpr std::array kDaemons{Daemon::kCache, Daemon::kCompile, Daemon::kStager,
                                     Daemon::kAgent};

/// Returns "cache", "compile", "stager" or "agent". That is the daemon's config section, and its
/// program's name after "stoker-".
std::string_view name_of(Daemon daemon);

/// The home of the daemons that an operator runs for a whole host.
inline constexpr const char* kSystemHome = "/etc/stoker";

/// Says where the files of a stack, which is one set of the four daemons, are kept.
///
/// A private stack keeps all of them under its home folder. Only the config and the keys are shared
/// among hosts. The rest is in a subfolder for each host, since homes are often on NFS. The
/// system's stack has its config and keys in /etc/stoker, and the rest in /run/stoker and
/// /var/lib/stoker.
class Home {
 public:
  /// Returns the home at `root`. If that is empty, it returns the default that `Stack::home`
  /// describes. It creates nothing.
  static Result<Home> find(const Path& root = {});

  /// Makes this host's folders, which only their owner may enter.
  Status create() const;
  /// Makes what a daemon needs in order to listen.
  Status create_for(Daemon daemon) const;

  bool is_system() const { return root_.lexically_normal() / "" == Path(kSystemHome) / ""; }
  /// Whether this home's clients use the system's daemon instead of a private one. Clients of the
  /// default home do if they may enter its folder in /run/stoker. That folder stays while the
  /// daemon restarts, so no client starts a private daemon meanwhile.
  bool uses_system(Daemon daemon) const;

  /// Returns this home as it is without the system's daemons. A private daemon that a job started
  /// while the system's was stopped may still be running there.
  Home without_system() const;

  /// Returns the home folder, as an absolute path.
  const Path& root() const { return root_; }
  Path config_file() const { return root_ / "stoker.toml"; }
  Path identity_file() const { return root_ / "identity"; }
  /// Returns the folder in which a daemon or its clients keep lasting data. Whoever uses it creates
  /// it.
  Path data_directory(Daemon daemon) const;
  Path log_file(Daemon daemon) const;
  /// Returns where the daemon listens. That directory also holds other small files, which mean
  /// nothing after a reboot.
  rpc::Endpoint endpoint(Daemon daemon) const;
  /// Returns the endpoint of every daemon that may be using this home's config, each user's stager
  /// included.
  std::vector<rpc::Endpoint> config_readers() const;

 private:
  Path root_;
  Path host_;
  bool is_default_ = false;
};

}  // namespace stoker
