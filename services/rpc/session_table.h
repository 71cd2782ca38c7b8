#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "common/event_loop.h"
#include "services/rpc/call.h"
#include "services/rpc/side_socket.h"

namespace stoker::rpc {

/// What a session has in flight. Answers under way keep it after the session has ended.
struct SessionLoad {
  std::atomic<bool> ended = false;
  std::atomic<std::size_t> calls = 0;
  std::atomic<std::uint64_t> unsent_bytes = 0;
};

struct Session {
  Peer peer;
  /// Absent for a client on another host.
  std::optional<SideSocket> side{};
  /// Of a client on another host.
  std::string key{};
  Fd process{};
  std::string routing_name{};
  std::shared_ptr<SessionLoad> load = std::make_shared<SessionLoad>();
};

/// A server's clients. A session lasts from its side socket's connection until that closes or its
/// process ends; a remote one, from its first request until the server ends it. For the loop's
/// thread only.
class SessionTable {
 public:
  SessionTable(EventLoop& loop, std::function<void(const Peer&)> on_end);
  ~SessionTable();

  Status listen(const std::string& path);
  /// Null if there is none. Valid until the loop's next turn.
  Session* find(const std::string& routing_name, bool remote);
  Session& admit_remote(const std::string& routing_name, const std::string& key,
                        const Grant& grant);
  void end_remote_if(const std::function<bool(const Session&)>& condition);
  void end(SessionId id);
  std::size_t size() const { return sessions_.size(); }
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
  /// By routing name, and whether remote.
  std::map<std::pair<std::string, bool>, SessionId> by_name_;
};

}  // namespace stoker::rpc
