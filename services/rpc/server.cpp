#include "services/rpc/server.h"

#include <sys/resource.h>
#include <unistd.h>

#include <mutex>

#include "common/catching.h"
#include "services/rpc/curve.h"
#include "services/rpc/session_table.h"
#include "services/schema/rpc.capnp.h"

namespace stoker::rpc {
namespace {

constexpr std::size_t kMaxCallsPerSession = 8192;
/// Once a client has this much in unread replies, its requests are refused. At twice this, its
/// session is ended.
constexpr Bytes kMaxUnsent = mebibytes(512);
/// What a queued reply costs beyond its body.
constexpr std::uint64_t kReplyOverhead = 1024;
constexpr std::size_t kMaxErrorLength = mebibytes(1).count;
/// How often an empty message is sent to each remote client. A ROUTER learns that a peer has gone
/// only by failing to send to it.
constexpr Duration kProbePeriod = 1s;

/// Where an answer goes.
struct ReturnAddress {
  std::string routing_name;
  bool remote = false;
  std::uint64_t id = 0;
  AnsweredRequest answered{};
};

/// Carries answers from any thread to the server's, for as long as there is a server.
struct Mailbox {
  std::mutex mutex;
  EventLoop* loop = nullptr;
  std::function<void(const ReturnAddress&, Result<Payload>)> deliver;
};

class PendingAnswer final : public Responder {
 public:
  PendingAnswer(std::shared_ptr<Mailbox> mailbox, ReturnAddress address, const Session& session,
                Deadline deadline)
      : mailbox_(std::move(mailbox)),
        address_(std::move(address)),
        peer_(session.peer),
        load_(session.load),
        deadline_(deadline) {
    ++load_->calls;
  }
  ~PendingAnswer() override {
    if (!answered_) {
      run_or_report(
          [this] { answer(Error{Code::kUnavailable, "the daemon dropped the request"}); });
    }
  }

  void answer(Result<Payload> outcome) override {
    if (answered_.exchange(true)) {
      return;
    }
    --load_->calls;
    const std::scoped_lock lock(mailbox_->mutex);
    if (mailbox_->loop != nullptr) {
      mailbox_->loop->post([mailbox = mailbox_, address = std::move(address_),
                            held = std::make_shared<Result<Payload>>(std::move(outcome))] {
        if (mailbox->loop != nullptr) {
          mailbox->deliver(address, std::move(*held));
        }
      });
    }
  }

  const Peer& peer() const override { return peer_; }
  RequestId id() const override { return id_; }
  Deadline deadline() const override { return deadline_; }
  bool abandoned() const override { return load_->ended || deadline_.expired(); }

 private:
  std::shared_ptr<Mailbox> mailbox_;
  ReturnAddress address_;
  RequestId id_ = address_.answered.id;
  Peer peer_;
  std::shared_ptr<SessionLoad> load_;
  Deadline deadline_;
  std::atomic<bool> answered_ = false;
};

Deadline deadline_of(schema::RequestHeader::Reader header) {
  const auto wait = static_cast<Duration::rep>(header.getTimeoutNanos());
  return wait <= 0 ? Deadline::never() : Deadline::after(Duration(wait));
}

void note_origin(schema::RequestHeader::Reader header, const Session& session,
                 AnsweredRequest& answered) {
  const auto thread_time = [](std::uint32_t thread, std::uint64_t nanos) {
    return ThreadTime{static_cast<pid_t>(thread), Instant(Duration(nanos))};
  };
  answered.id = RequestId{std::hash<std::string>()(session.routing_name) + header.getId()};
  answered.client = session.peer.pid;
  answered.called = thread_time(header.getCallerThread(), header.getCalledAtNanos());
  answered.sent = thread_time(header.getSenderThread(), header.getSentAtNanos());
}

/// Counts a reply against its session until ZeroMQ has let go of it.
std::shared_ptr<void> charge(const std::shared_ptr<SessionLoad>& load, std::uint64_t size) {
  load->unsent_bytes += size;
  return {nullptr, [load, size](void*) { load->unsent_bytes -= size; }};
}

}  // namespace

class Server::Impl {
 public:
  struct Method {
    std::string name;
    Dispatch dispatch;
    /// The right that a client on another host needs. If it is absent, only this host may call the
    /// method.
    std::optional<Right> right{};
  };

  explicit Impl(EventLoop& loop)
      : loop_(loop), sessions_(loop, [this](const Peer& peer) {
          for (const auto& callback : end_callbacks) {
            callback(peer);
          }
        }) {
    mailbox_->loop = &loop;
    mailbox_->deliver = std::bind_front(&Impl::deliver, this);
  }
  ~Impl() {
    const std::scoped_lock lock(mailbox_->mutex);
    mailbox_->loop = nullptr;
  }

  Status listen(const Endpoint& endpoint) {
    STOKER_ASSIGN(paths_, SocketPaths::open(endpoint));
    if (!socket_) {
      STOKER_ASSIGN(socket_, FrameSocket::open(loop_, zmq::socket_type::router,
                                               std::bind_front(&Impl::receive, this, std::nullopt),
                                               [](zmq::socket_t& /*unbound*/) {}));
    }
    STOKER_TRY(socket_->bind(paths_.rpc_address()));
    // The side socket is opened last, since clients take it to mean that the daemon is ready.
    return sessions_.listen(paths_.side_path());
  }

  Result<std::string> listen_tcp(const std::string& address, const Identity& identity) {
    STOKER_ASSIGN(tcp_, CurveListener::bind(loop_, address, identity, allowed_,
                                            std::bind_front(&Impl::receive, this)));
    loop_.every(kProbePeriod, [this, mailbox = mailbox_] {
      if (mailbox->loop != nullptr) {
        sessions_.end_remote_if([this](const Session& session) { return !notify(session, {}); });
      }
    });
    return tcp_->address();
  }

  void allow(AllowList keys) {
    allowed_ = std::move(keys);
    sessions_.end_remote_if([this](const Session& session) {
      const auto listed = allowed_.find(session.key);
      const bool changed = listed == allowed_.end() || listed->second != *session.peer.grant;
      if (changed) {
        notify(session, Error{Code::kUnavailable, "the rights of this key have changed"});
      }
      return changed;
    });
  }

  SessionTable& sessions() { return sessions_; }

  std::map<std::uint64_t, Method> methods;
  std::vector<std::function<void(const Peer&)>> end_callbacks;
  Observer observer;
  bool admits_other_users = false;

 private:
  /// `key` is absent for a client on this host.
  void receive(const std::optional<std::string>& key, Frames frames) {
    ReturnAddress address{.routing_name = frames[0].to_string(), .remote = key.has_value()};
    const Status accepted =
        catching([&] { return accept(address, key.value_or(""), std::move(frames)); });
    if (!accepted) {
      deliver(address, accepted.error());
    }
  }

  Result<Session*> session_of(const ReturnAddress& address, const std::string& key) {
    Session* session = sessions_.find(address.routing_name, address.remote);
    if (session != nullptr && session->key == key) {
      return session;
    }
    const auto listed = allowed_.find(key);
    if (session == nullptr && listed != allowed_.end() && address.id == 1) {
      return &sessions_.admit_remote(address.routing_name, key, listed->second);
    }
    return fail(Code::kUnavailable, "the connection has no session; connect again");
  }

  /// Turns a new client away while the daemon still has descriptors for its own files.
  Status check_room_for(const Session& newcomer) {
    const std::size_t others = sessions_.size() - 1;
    rlimit files{};
    if (::getrlimit(RLIMIT_NOFILE, &files) != 0 ||
        sessions_.descriptors() <= files.rlim_cur / 4 * 3) {
      return {};
    }
    sessions_.end(newcomer.peer.session);
    return fail(Code::kOverloaded,
                "the daemon has {} clients, which is all that its open-file limit of {} allows; "
                "close some, or raise the limit (ulimit -Hn)",
                others, files.rlim_cur);
  }

  Status authorize(const Peer& peer, const Method& method) const {
    if (!peer.remote() && !admits_other_users && peer.uid != ::geteuid()) {
      return fail(Code::kPermissionDenied, "the daemon serves uid {} only, not uid {}", ::geteuid(),
                  peer.uid);
    }
    if (!peer.remote() || method.name == "Ping") {
      return {};
    }
    if (!method.right) {
      return fail(Code::kPermissionDenied, "{} is for the daemon's own host", method.name);
    }
    if (!peer.grant->allows(*method.right)) {
      return fail(Code::kPermissionDenied, "the key {} may not {}{}", peer.grant->name,
                  method.right == Right::kCheckpoints ? "use " : "", name_of(*method.right));
    }
    return {};
  }

  Status accept(ReturnAddress& address, const std::string& key, Frames frames) {
    STOKER_ASSIGN(const auto header, parse_frame<schema::RequestHeader>(std::move(frames[1])));
    address.id = header->getId();
    if (header->getVersion() > schema::PROTOCOL_VERSION) {
      return fail(Code::kUnsupported,
                  "the client speaks protocol {} and the daemon {}; upgrade and restart the daemon",
                  header->getVersion(), schema::PROTOCOL_VERSION);
    }
    STOKER_ASSIGN(Session * session, session_of(address, key));
    if (address.id == 1) {
      STOKER_TRY(check_room_for(*session));
    }
    STOKER_ASSIGN(auto descriptors,
                  take_sent_ahead(session->side, address.id, header->getDescriptors()));
    const auto method = methods.find(header->getMethod());
    if (method == methods.end()) {
      return fail(Code::kUnsupported, "the daemon has no method {:#x}; upgrade and restart it",
                  header->getMethod());
    }
    address.answered.method = method->second.name;
    note_origin(header.get(), *session, address.answered);
    STOKER_TRY(authorize(session->peer, method->second));
    if (method->second.name != "Ping" && !method->second.name.starts_with("Daemon")) {
      session->is_working = true;
    }
    if (frames.size() != 3) {
      return fail(Code::kInvalidArgument, "malformed request: it must be a header and a body");
    }
    if (session->load->calls >= kMaxCallsPerSession ||
        session->load->unsent_bytes > kMaxUnsent.count) {
      return fail(Code::kOverloaded, "a client may have {} calls waiting and {} of replies unread",
                  kMaxCallsPerSession, kMaxUnsent);
    }
    STOKER_ASSIGN(Payload body, to_payload(std::move(frames[2])));
    body.descriptors = std::move(descriptors);
    const auto pending =
        std::make_shared<PendingAnswer>(mailbox_, address, *session, deadline_of(header.get()));
    const Status handled = catching([&] { method->second.dispatch(std::move(body), pending); });
    if (!handled) {
      pending->answer(handled.error());
    }
    return {};
  }

  void deliver(const ReturnAddress& address, Result<Payload> outcome) {
    Session* session = sessions_.find(address.routing_name, address.remote);
    if (session != nullptr && outcome) {
      if (const Status sent = send_ahead(session->side, address.id, outcome->descriptors); !sent) {
        outcome = sent.error();
      }
    }
    if (observer) {
      AnsweredRequest answered = address.answered;
      answered.error = outcome ? std::nullopt : std::optional(outcome.error().code);
      observer(answered);
    }
    const std::shared_ptr<SessionLoad>& load =
        session != nullptr ? session->load : sessionless_load_;
    if (load->unsent_bytes > 2 * kMaxUnsent.count) {
      if (session != nullptr) {
        sessions_.end(session->peer.session);
      }
      return;
    }
    transmit(address, outcome, load, session == nullptr);
  }

  /// Sends a remote client a message that answers no request. An error tells it that its session
  /// has ended, and success is only a probe. Returns false if the client has gone.
  bool notify(const Session& session, const Status& news) {
    return transmit({.routing_name = session.routing_name, .remote = true},
                    news ? Result<Payload>(Payload()) : news.error(), session.load, !news);
  }

  bool transmit(const ReturnAddress& address, const Result<Payload>& outcome,
                const std::shared_ptr<SessionLoad>& load, bool session_ended) {
    Outgoing<schema::ReplyHeader> header;
    header->setId(address.id);
    header->setSessionEnded(session_ended);
    if (outcome) {
      header->setDescriptors(static_cast<std::uint16_t>(outcome->descriptors.size()));
    } else {
      header->setErrorCode(static_cast<std::uint16_t>(outcome.error().code));
      header->setErrorMessage(outcome.error().message.substr(0, kMaxErrorLength));
    }
    const Payload head = *header.pack();
    Frames frames;
    frames.emplace_back(address.routing_name);
    frames.push_back(to_frame(head, charge(load, head.words.asBytes().size() + kReplyOverhead)));
    frames.push_back(outcome && outcome->owner
                         ? to_frame(*outcome, charge(load, outcome->words.asBytes().size()))
                         : zmq::message_t());
    return (address.remote ? tcp_->socket() : *socket_).send(std::move(frames));
  }

  EventLoop& loop_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  /// The replies to all peers that have no session are counted together here.
  std::shared_ptr<SessionLoad> sessionless_load_ = std::make_shared<SessionLoad>();
  SocketPaths paths_;
  // The socket closes first, so that its last replies leave before clients see the hang-up.
  SessionTable sessions_;
  std::unique_ptr<FrameSocket> socket_;
  AllowList allowed_;
  std::unique_ptr<CurveListener> tcp_;
};

Server::Server(EventLoop& loop) : impl_(std::make_unique<Impl>(loop)) {
  handle<schema::Ping>([](const Call<schema::Ping>& call) { call.reply(); });
}

Server::~Server() = default;

void Server::add_method(capnp::StructSchema method, Dispatch dispatch) {
  impl_->methods[method.getProto().getId()] = {method.getShortDisplayName().cStr(),
                                               std::move(dispatch)};
}

void Server::expose_method(std::uint64_t method, Right right) {
  impl_->methods.at(method).right = right;
}

Result<std::string> Server::listen_tcp(const std::string& address, const Identity& identity) {
  const auto listening = impl_->listen_tcp(address, identity);
  return listening ? listening : within("listening on " + address, listening.error());
}

void Server::allow(AllowList keys) { impl_->allow(std::move(keys)); }

void Server::on_session_end(std::function<void(const Peer&)> callback) {
  impl_->end_callbacks.push_back(std::move(callback));
}

void Server::observe(Observer observer) { impl_->observer = std::move(observer); }

void Server::admit_other_users() { impl_->admits_other_users = true; }

Status Server::listen(const Endpoint& endpoint) {
  const Status listening = impl_->listen(endpoint);
  return listening ? listening : within(endpoint.directory.native(), listening.error());
}

void Server::stop_listening() { impl_->sessions().stop_listening(); }

std::size_t Server::session_count() const { return impl_->sessions().size(); }

std::vector<Peer> Server::working_peers() const { return impl_->sessions().working_peers(); }

std::vector<std::string> Server::method_names() const {
  std::vector<std::string> names{std::string(AnsweredRequest().method)};
  for (const auto& [id, method] : impl_->methods) {
    names.push_back(method.name);
  }
  return names;
}

}  // namespace stoker::rpc
