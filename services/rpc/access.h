#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

/// Who may do what from another host. A client on the daemon's own host is known by its uid.
namespace stoker::rpc {

/// What a key on another host can be allowed: to read the cache, write to it, build in the pool,
/// run kernels on the agent, or keep checkpoint replicas with the stager.
enum class Right : std::uint8_t { kRead, kWrite, kBuild, kRun, kCheckpoints };

/// Returns the right's name in an allow-list: "read", "write", "build", "run" or "checkpoints".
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
  /// The cache namespaces that the rights cover. An empty list means all of them.
  std::vector<std::string> spaces{};

  bool allows(Right right) const;
  bool allows(Right right, std::string_view space) const;
  bool operator==(const Grant&) const = default;
};

/// The keys that a daemon admits, with each one's grant under its public key.
using AllowList = std::map<std::string, Grant>;

/// How to reach a daemon on another host: where it is, its public key, and the key pair that this
/// client proves itself with.
struct Remote {
  /// HOST:PORT.
  std::string address;
  std::string server_key;
  Identity identity;
};

}  // namespace stoker::rpc
