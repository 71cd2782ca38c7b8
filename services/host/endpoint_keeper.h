#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "common/event_loop.h"
#include "services/rpc/server.h"
#include "services/stack/home.h"

namespace stoker::host {

/// Holds a daemon's endpoint, which is its lock and its sockets, and makes those files again if
/// they are deleted. Clients that are connected notice neither. Use it only on the loop's thread.
class EndpointKeeper {
 public:
  /// Takes the lock, and writes `note` in it. `AlreadyExists` if another daemon has the endpoint,
  /// even one whose files had been deleted.
  Status lock(const Home& home, Daemon daemon, std::string note);
  /// Lets clients in. `on_recall` runs whenever one has found the endpoint broken, and that client
  /// waits until it returns. The loop and the server must outlive every later call.
  Status listen(EventLoop& loop, rpc::Server& server, std::function<void()> on_recall);

  /// Whether the lock and both sockets are still the files that this daemon made.
  bool is_intact() const;
  bool has_folder() const;
  /// Whether this host's whole part of a private home has been deleted or moved.
  bool has_lost_home() const;
  /// Makes whatever is missing. `AlreadyExists` if another daemon has taken the endpoint.
  Status mend();

  /// Leaves every later recall unanswered, so that its client waits for this process to end.
  void hold_recalls();
  /// Lets another daemon have the endpoint. Clients that are connected stay so.
  void release();
  bool is_released() const { return !lock_; }

 private:
  Status take_lock();
  Status bind_sockets();
  bool has_sockets() const;

  Home home_;
  Daemon daemon_{};
  rpc::Endpoint endpoint_;
  std::string note_;
  EventLoop* loop_ = nullptr;
  rpc::Server* server_ = nullptr;
  Fd recalls_;
  Fd lock_;
  /// The folder above the endpoint's, and the sockets' files. They are held open so that their
  /// inode numbers cannot go to other files.
  Fd parent_;
  std::map<Path, Fd> sockets_;
};

}  // namespace stoker::host
