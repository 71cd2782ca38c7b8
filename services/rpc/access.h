#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

/// Who may do what from another host. A client on the daemon's own host is known by its uid.
namespace stoker::rpc {

enum class Right : std::uint8_t { kRead, kWrite, kBuild, kRun, kCheckpoints };

/// "read", "write", "build", "run" or "checkpoints".
std::string_view name_of(Right right);

/// A CURVE key pair, in hexadecimal. One serves a stack both as a client and as a server.
struct Identity {
  std::string public_key;
  std::string secret_key;
};

/// What one key may do.
struct Grant {
  std::string name;
  std::vector<Right> rights;
  /// The cache namespaces that the rights cover. Empty for all.
  std::vector<std::string> spaces{};

  bool allows(Right right) const;
  bool allows(Right right, std::string_view space) const;
  bool operator==(const Grant&) const = default;
};

/// By public key.
using AllowList = std::map<std::string, Grant>;

/// A daemon on another host, and who to be there.
struct Remote {
  /// HOST:PORT.
  std::string address;
  std::string server_key;
  Identity identity;
};

}  // namespace stoker::rpc
