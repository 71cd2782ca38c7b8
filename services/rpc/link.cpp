#include "services/rpc/link.h"

#include <unistd.h>

#include "common/catching.h"
#include "common/random.h"
#include "services/schema/rpc.capnp.h"

namespace stoker::rpc {
namespace {

constexpr std::size_t kMaxPending = 4096;
/// Silence is measured in unanswered pings and not on a clock, so that a client which was itself
/// suspended does not wake up and blame the daemon.
constexpr int kPingsPerSilenceLimit = 5;
/// How long calls still wait after a hang-up. Replies come on another socket than the hang-up does,
/// and may be just behind it.
constexpr Duration kWaitForLastReplies = 100ms;

Error error_in(schema::ReplyHeader::Reader header) {
  const auto code = static_cast<Code>(header.getErrorCode());
  return {code <= kLastCode ? code : Code::kInternal, std::string(view(header.getErrorMessage()))};
}

}  // namespace

ThreadTime this_thread_now() { return {::gettid(), std::chrono::steady_clock::now()}; }

Link::Link(EventLoop& loop, const ChannelOptions& options)
    : loop_(loop),
      program_(fmt::format("stoker-{}{}", options.endpoint.name,
                           options.remote ? " at " + options.remote->address : "")),
      silence_limit_(options.silence_limit),
      remote_(options.remote),
      session_(random_u64() | 1U) {}

Result<std::shared_ptr<Link>> Link::dial(EventLoop& loop, const ChannelOptions& options) {
  std::shared_ptr<Link> link(new Link(loop, options));
  if (!options.remote) {
    STOKER_ASSIGN(link->paths_, SocketPaths::find(options.endpoint));
    STOKER_ASSIGN(SideSocket side, SideSocket::connect(link->paths_.side_path(), link->session_));
    link->side_.emplace(std::move(side));
  }
  return link;
}

void Link::open() {
  self_ = shared_from_this();
  const Status opened = catching([this] { return remote_ ? open_remote(*remote_) : open_local(); });
  if (!opened) {
    failure_to_open_ = opened.error();
    close(opened.error());
  }
}

Status Link::open_local() {
  STOKER_ASSIGN(socket_, FrameSocket::open(
                             loop_, zmq::socket_type::dealer, std::bind_front(&Link::receive, this),
                             [this](zmq::socket_t& socket) {
                               socket.set(zmq::sockopt::routing_id, routing_name(session_));
                               socket.connect(paths_.rpc_address());
                             }));
  return loop_.watch(side_->descriptor(), [this] {
    if (!side_->receive()) {
      hung_up(stopped());
    }
  });
}

Status Link::open_remote(const Remote& remote) {
  STOKER_ASSIGN(CurveConnection connection, connect_curve(loop_, remote, routing_name(session_),
                                                          std::bind_front(&Link::receive, this),
                                                          std::bind_front(&Link::hung_up, this)));
  monitor_ = std::move(connection.monitor);
  socket_ = std::move(connection.socket);
  // ZeroMQ says nothing of a name that does not resolve, and never tries it again.
  loop_.after(silence_limit_, [weak = weak_from_this()] {
    if (const auto self = weak.lock(); self && !self->has_answered_) {
      self->hung_up(
          fail(Code::kUnavailable, "{} is not reachable; is its name right?", self->program_));
    }
  });
  return {};
}

void Link::exchange(std::uint64_t method, const Payload& payload, Deadline deadline,
                    ThreadTime called, Completion done) {
  if (pending_.size() >= kMaxPending) {
    done(fail(Code::kOverloaded, "{} calls to {} are waiting already", kMaxPending, program_));
    return;
  }
  if (const Status sent = transmit(method, payload, deadline, called); !sent) {
    done(sent.error());
    return;
  }
  const std::uint64_t id = last_id_;
  const Duration wait = deadline.is_never() ? Duration::max() : deadline.remaining();
  const EventLoop::Timer expiry = loop_.after(wait, [this, id, wait] {
    complete(id, fail(Code::kTimeout, "{} did not answer within {}", program_, to_string(wait)));
  });
  pending_.emplace(id, Pending{std::move(done), expiry});
  schedule_ping();
}

Status Link::transmit(std::uint64_t method, const Payload& payload, Deadline deadline,
                      ThreadTime called) {
  if (alive_) {
    Outgoing<schema::RequestHeader> header;
    header->setVersion(schema::PROTOCOL_VERSION);
    header->setId(last_id_ + 1);
    header->setMethod(method);
    header->setTimeoutNanos(deadline.is_never() ? 0 : std::max(deadline.remaining(), 1ns).count());
    header->setDescriptors(static_cast<std::uint16_t>(payload.descriptors.size()));
    const ThreadTime sent = this_thread_now();
    header->setCallerThread(called.thread);
    header->setCalledAtNanos(called.at.time_since_epoch().count());
    header->setSenderThread(sent.thread);
    header->setSentAtNanos(sent.at.time_since_epoch().count());
    STOKER_TRY(send_ahead(side_, last_id_ + 1, payload.descriptors));
    ++last_id_;
    Frames frames;
    frames.push_back(to_frame(*header.pack()));
    frames.push_back(to_frame(payload));
    if (socket_->send(std::move(frames))) {
      return {};
    }
    hung_up(stopped());
  }
  return failure_to_open_.value_or(stopped());
}

void Link::receive(Frames frames) {
  has_answered_ = true;
  unanswered_pings_ = 0;
  const auto parsed = parse_frame<schema::ReplyHeader>(std::move(frames[0]));
  if (!parsed || frames.size() != 2) {
    fail_all(fail(Code::kInternal, "{} sent a malformed reply", program_));
    return;
  }
  const auto header = parsed->get();
  if (header.getSessionEnded()) {
    hung_up(error_in(header));
  }
  complete(header.getId(), catching([&]() -> Result<Payload> {
             if (header.getErrorCode() != 0) {
               return error_in(header);
             }
             STOKER_ASSIGN(auto descriptors,
                           take_sent_ahead(side_, header.getId(), header.getDescriptors()));
             STOKER_ASSIGN(Payload body, to_payload(std::move(frames[1])));
             body.descriptors = std::move(descriptors);
             return body;
           }));
}

void Link::complete(std::uint64_t id, Result<Payload> outcome) {
  if (const auto call = pending_.extract(id)) {
    loop_.cancel(call.mapped().expiry);
    call.mapped().done(std::move(outcome));
  }
}

void Link::fail_all(const Error& reason) {
  while (!pending_.empty()) {
    complete(pending_.begin()->first, reason);
  }
}

Error Link::stopped() const {
  return fail(Code::kUnavailable, "{} stopped before it answered", program_);
}

void Link::hung_up(const Error& reason) {
  if (alive_.exchange(false)) {
    loop_.unwatch(side_ ? side_->descriptor() : -1);
    loop_.after(pending_.empty() ? 0s : kWaitForLastReplies,
                [self = shared_from_this(), reason] { self->close(reason); });
  }
}

void Link::close(const Error& reason) {
  alive_ = false;
  const std::shared_ptr<Link> self = std::move(self_);
  loop_.unwatch(side_ ? side_->descriptor() : -1);
  if (ping_timer_) {
    loop_.cancel(*ping_timer_);
  }
  socket_.reset();
  if (!has_answered_) {
    FrameSocket::close_without_waiting(std::move(monitor_));
  }
  monitor_.reset();
  side_.reset();
  fail_all(reason);
}

void Link::schedule_ping() {
  if (!ping_timer_) {
    ping_timer_ =
        loop_.after(silence_limit_ / kPingsPerSilenceLimit, [this] { ping_or_give_up(); });
  }
}

void Link::ping_or_give_up() {
  ping_timer_.reset();
  if (pending_.empty()) {
    unanswered_pings_ = 0;
  } else if (++unanswered_pings_ > kPingsPerSilenceLimit) {
    unanswered_pings_ = 0;
    fail_all(fail(Code::kTimeout, "{} has not answered for {}; see `stoker status`", program_,
                  to_string(silence_limit_)));
    if (!has_answered_) {
      hung_up(stopped());  // ZeroMQ neither reports nor retries some failures to connect.
    }
  } else {
    (void)transmit(capnp::typeId<schema::Ping>(), *Outgoing<schema::Ping::Request>().pack(),
                   Deadline::never(), this_thread_now());
    schedule_ping();
  }
}

}  // namespace stoker::rpc
