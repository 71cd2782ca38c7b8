#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/event_loop.h"
#include "services/rpc/call.h"
#include "services/rpc/side_socket.h"

namespace stoker::rpc {

/// Counts what a session has in flight. It is shared with unfinished answers, so it outlives the
/// session.
struct SessionLoad {
  std::atomic<bool> ended = false;
  std::atomic<std::size_t> calls = 0;
  std::atomic<std::uint64_t> unsent_bytes = 0;
};

/// One connected client, as the server sees it.
struct Session {
  Peer peer;
  /// The side socket, which a client on another host does not have.
  std::optional<SideSocket> side{};
  /// The public key of a client on another host. It is empty for a local one.
  std::string key{};
  /// This becomes readable when a local client's process ends.
  Fd process{};
  std::string routing_name{};
  /// Whether it has called a method other than those that every daemon has.
  bool is_working = false;
  std::shared_ptr<SessionLoad> load = std::make_shared<SessionLoad>();
};

/// The clients of a server. A local session lasts from when its side socket connects until that
/// closes or its process ends. A remote one lasts from its first request until the server ends it.
/// Only the loop's thread may use this.
class SessionTable {
 public:
  SessionTable(EventLoop& loop, std::function<void(const Peer&)> on_end);
  ~SessionTable();

  /// Takes new clients at the path, and no longer at an earlier one.
  Status listen(const std::string& path);
  void stop_listening();
  /// Returns the session with that ZeroMQ routing id, or null. Do not keep the pointer past the
  /// current callback.
  Session* find(const std::string& routing_name, bool remote);
  Session& admit_remote(const std::string& routing_name, const std::string& key,
                        const Grant& grant);
  void end_remote_if(const std::function<bool(const Session&)>& condition);
  void end(SessionId id);
  std::size_t size() const { return sessions_.size(); }
  std::vector<Peer> working_peers() const;
  /// How many of this process's descriptors the sessions take up, ZeroMQ's among them.
  std::size_t descriptors() const;

 private:
  void accept_waiting();
  void admit(SideSocket side);
  void receive(SessionId id);
  void forget(const Session& session);

  EventLoop& loop_;
  std::function<void(const Peer&)> on_end_;
  Fd listener_;
  std::optional<EventLoop::Timer> resume_;
  std::uint64_t admitted_ = 0;
  std::map<SessionId, Session> sessions_;
  /// Finds a session by its routing name and by whether it is remote.
  std::map<std::pair<std::string, bool>, SessionId> by_name_;
};

}  // namespace stoker::rpc
