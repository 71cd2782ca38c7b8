#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>

#include "common/event_loop.h"
#include "services/rpc/call.h"
#include "services/rpc/channel.h"
#include "services/rpc/curve.h"
#include "services/rpc/side_socket.h"

namespace stoker::rpc {

/// Returns the calling thread's id and the current time.
ThreadTime this_thread_now();

/// One connection of a `Channel`, which lasts until either side hangs up, and the calls in flight
/// on it. Any thread may call `dial`, `alive` and `session`. Only the loop's thread may call the
/// rest.
class Link : public std::enable_shared_from_this<Link> {
 public:
  using Completion = std::function<void(Result<Payload>)>;

  /// Starts to connect, without waiting for the daemon to answer. The error is `NotFound` or
  /// `Unavailable` if nothing listens on this host.
  static Result<std::shared_ptr<Link>> dial(EventLoop& loop, const ChannelOptions& options);

  bool alive() const { return alive_; }
  std::uint64_t session() const { return session_; }

  /// Starts to receive on the loop. The link then keeps itself alive until it is closed.
  void open();
  /// Sends a request, and calls `done` exactly once with its reply or an error.
  void exchange(std::uint64_t method, const Payload& payload, Deadline deadline, ThreadTime called,
                Completion done);
  /// Ends the session, and fails every call in flight with `reason`.
  void close(const Error& reason);

 private:
  struct Pending {
    Completion done;
    EventLoop::Timer expiry;
  };

  Link(EventLoop& loop, const ChannelOptions& options);
  Status open_local();
  Status open_remote(const Remote& remote);
  Status transmit(std::uint64_t method, const Payload& payload, Deadline deadline,
                  ThreadTime called);
  void receive(Frames frames);
  void complete(std::uint64_t id, Result<Payload> outcome);
  void fail_all(const Error& reason);
  void hung_up(const Error& reason);
  Error stopped() const;
  void schedule_ping();
  void ping_or_give_up();

  EventLoop& loop_;
  const std::string program_;
  const Duration silence_limit_;
  const std::optional<Remote> remote_;
  SocketPaths paths_;
  const std::uint64_t session_;
  std::atomic<bool> alive_ = true;
  std::optional<SideSocket> side_;
  std::unique_ptr<FrameSocket> monitor_;
  std::unique_ptr<FrameSocket> socket_;
  /// This keeps the link alive from `open` until `close`.
  std::shared_ptr<Link> self_;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, Pending> pending_;
  std::optional<EventLoop::Timer> ping_timer_;
  int unanswered_pings_ = 0;
  /// Why `open` failed. It is kept for the calls that were queued behind it.
  std::optional<Error> failure_to_open_;
  bool has_answered_ = false;
};

}  // namespace stoker::rpc
