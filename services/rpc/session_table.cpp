#include "services/rpc/session_table.h"

#include "common/process/process_watch.h"

namespace stoker::rpc {

SessionTable::SessionTable(EventLoop& loop, std::function<void(const Peer&)> on_end)
    : loop_(loop), on_end_(std::move(on_end)) {}

SessionTable::~SessionTable() {
  loop_.unwatch(listener_.get());
  if (resume_) {
    loop_.cancel(*resume_);
  }
  for (const auto& [id, session] : sessions_) {
    forget(session);
  }
}

Status SessionTable::listen(const std::string& path) {
  STOKER_ASSIGN(Fd listener, SideSocket::listen(path));
  stop_listening();
  listener_ = std::move(listener);
  return loop_.watch(listener_.get(), [this] { accept_waiting(); });
}

void SessionTable::stop_listening() {
  accept_waiting();
  loop_.unwatch(listener_.get());
  if (const auto timer = std::exchange(resume_, std::nullopt)) {
    loop_.cancel(*timer);
  }
  listener_.reset();
}

std::vector<Peer> SessionTable::working_peers() const {
  std::vector<Peer> peers;
  for (const auto& [id, session] : sessions_) {
    if (session.is_working) {
      peers.push_back(session.peer);
    }
  }
  return peers;
}

Session* SessionTable::find(const std::string& routing_name, bool remote) {
  if (!remote && !by_name_.contains({routing_name, remote})) {
    // A client sends its routing id on the side socket before its first request, so that packet is
    // already waiting to be read.
    accept_waiting();
    for (auto next = sessions_.begin(); next != sessions_.end();) {
      if (const auto current = next++; current->second.routing_name.empty()) {
        receive(current->first);
      }
    }
  }
  const auto found = by_name_.find({routing_name, remote});
  return found == by_name_.end() ? nullptr : &sessions_.at(found->second);
}

Session& SessionTable::admit_remote(const std::string& routing_name, const std::string& key,
                                    const Grant& grant) {
  const SessionId id{++admitted_};
  by_name_[{routing_name, true}] = id;
  const Peer peer{.session = id, .uid = ~uid_t{0}, .grant = std::make_shared<Grant>(grant)};
  return sessions_.emplace(id, Session{.peer = peer, .key = key, .routing_name = routing_name})
      .first->second;
}

void SessionTable::end_remote_if(const std::function<bool(const Session&)>& condition) {
  for (auto next = sessions_.begin(); next != sessions_.end();) {
    if (const auto current = next++; current->second.peer.remote() && condition(current->second)) {
      end(current->first);
    }
  }
}

void SessionTable::end(SessionId id) {
  if (const auto ended = sessions_.extract(id)) {
    forget(ended.mapped());
    on_end_(ended.mapped().peer);
  }
}

std::size_t SessionTable::descriptors() const {
  // Every session has a ZeroMQ connection. A local one also has a side socket and a pidfd.
  std::size_t count = 0;
  for (const auto& [id, session] : sessions_) {
    count += session.peer.remote() ? 1 : 3;
  }
  return count;
}

void SessionTable::forget(const Session& session) {
  session.load->ended = true;
  loop_.unwatch(session.side ? session.side->descriptor() : -1);
  loop_.unwatch(session.process.get());
  by_name_.erase({session.routing_name, session.peer.remote()});
}

void SessionTable::accept_waiting() {
  while (listener_ && !resume_) {
    Result<SideSocket> side = SideSocket::accept(listener_);
    if (side) {
      admit(*std::move(side));
    } else if (side.error().code == Code::kNotFound) {
      return;
    } else {
      // The process is out of descriptors. The listener stays readable, so pause instead of
      // spinning.
      loop_.unwatch(listener_.get());
      resume_ = loop_.after(100ms, [this] {
        resume_.reset();
        (void)loop_.watch(listener_.get(), [this] { accept_waiting(); });
      });
    }
  }
}

void SessionTable::admit(SideSocket side) {
  const ucred credentials = side.peer();
  const SessionId id{++admitted_};
  Session& session =
      sessions_.emplace(id, Session{{id, credentials.uid, credentials.pid}, std::move(side)})
          .first->second;
  Status watched = loop_.watch(session.side->descriptor(), [this, id] { receive(id); });
  // The pid is 0 for a client in a pid namespace that this one cannot see. Its session then ends
  // only when its socket closes.
  if (watched && credentials.pid != 0) {
    watched = [&]() -> Status {
      STOKER_ASSIGN(session.process, watch_process(credentials.pid));
      return loop_.watch(session.process.get(), [this, id] { end(id); });
    }();
  }
  if (!watched) {
    end(id);
  }
}

void SessionTable::receive(SessionId id) {
  Session& session = sessions_.at(id);
  if (!session.side->receive()) {
    end(id);
  } else if (const auto routing_id = session.side->routing_id();
             routing_id && session.routing_name.empty()) {
    if (by_name_.emplace(std::pair(routing_name(*routing_id), false), id).second) {
      session.routing_name = routing_name(*routing_id);
    } else {
      end(id);
    }
  }
}

}  // namespace stoker::rpc
