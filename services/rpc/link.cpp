#include "services/rpc/link.h"

#include "common/random.h"
#include "services/schema/rpc.capnp.h"

namespace stoker::rpc {
namespace {

constexpr std::size_t kMaxPending = 4096;
/// Silence is counted in pulses, not read off a clock, so that a client which was itself stopped
/// does not wake up and blame the daemon.
constexpr int kPulsesPerPatience = 5;
/// Replies travel on another socket than the hang-up, and may be just behind it.
constexpr Duration kLastReplies = 100ms;

Error error_in(schema::ReplyHeader::Reader header) {
  const auto code = static_cast<Code>(header.getErrorCode());
  return {code <= kLastCode ? code : Code::kInternal, std::string(view(header.getErrorMessage()))};
}

}  // namespace

Link::Link(EventLoop& loop, std::string program, Duration patience, SocketPaths paths,
           SideSocket side, std::uint64_t session)
    : loop_(loop),
      program_(std::move(program)),
      patience_(patience),
      paths_(std::move(paths)),
      session_(session),
      side_(std::move(side)) {}

Result<std::shared_ptr<Link>> Link::dial(EventLoop& loop, const Endpoint& endpoint,
                                         Duration patience) {
  STOKER_ASSIGN(SocketPaths paths, SocketPaths::open(endpoint));
  const std::uint64_t session = random_u64() | 1U;
  STOKER_ASSIGN(SideSocket side, SideSocket::connect(paths.side_path(), session));
  return std::shared_ptr<Link>(new Link(loop, "stoker-" + endpoint.name, patience, std::move(paths),
                                        std::move(side), session));
}

void Link::open() {
  const Status opened = [this]() -> Status {
    STOKER_ASSIGN(socket_, FrameSocket::connect(loop_, paths_.rpc_address(), routing_name(session_),
                                                std::bind_front(&Link::receive, this)));
    return loop_.watch(side_->descriptor(), [self = shared_from_this()] {
      if (!self->side_->receive()) {
        self->hung_up();
      }
    });
  }();
  if (!opened) {
    close(opened.error());
  }
}

void Link::exchange(std::uint64_t method, const Payload& payload, Deadline deadline,
                    Completion done) {
  if (pending_.size() >= kMaxPending) {
    done(fail(Code::kOverloaded, "{} calls to {} are waiting already", kMaxPending, program_));
    return;
  }
  const std::uint64_t id = ++last_id_;
  if (const Status sent = transmit(id, method, payload, deadline); !sent) {
    done(sent.error());
    return;
  }
  const Duration wait = deadline.is_never() ? Duration::max() : deadline.remaining();
  const EventLoop::Timer expiry = loop_.after(wait, [this, id, wait] {
    complete(id, fail(Code::kTimeout, "{} did not answer within {}", program_, to_string(wait)));
  });
  pending_.emplace(id, Pending{std::move(done), expiry});
  keep_checking_pulse();
}

Status Link::transmit(std::uint64_t id, std::uint64_t method, const Payload& payload,
                      Deadline deadline) {
  if (alive_) {
    Outgoing<schema::RequestHeader> header;
    header->setVersion(schema::PROTOCOL_VERSION);
    header->setId(id);
    header->setMethod(method);
    header->setTimeoutNanos(deadline.is_never() ? 0 : std::max(deadline.remaining(), 1ns).count());
    header->setDescriptors(static_cast<std::uint16_t>(payload.descriptors.size()));
    if (!payload.descriptors.empty()) {
      STOKER_TRY(side_->send(id, payload.descriptors));
    }
    Frames frames;
    frames.push_back(to_frame(*header.pack()));
    frames.push_back(to_frame(payload));
    if (socket_->send(std::move(frames))) {
      return {};
    }
    hung_up();
  }
  return fail(Code::kUnavailable, "{} has stopped", program_);
}

void Link::receive(Frames frames) {
  silent_pulses_ = 0;
  const auto parsed = parse_frame<schema::ReplyHeader>(std::move(frames[0]));
  if (!parsed || frames.size() != 2) {
    fail_all(fail(Code::kInternal, "{} sent a malformed reply", program_));
    return;
  }
  const auto header = parsed->get();
  complete(header.getId(), [&]() -> Result<Payload> {
    if (header.getErrorCode() != 0) {
      return error_in(header);
    }
    STOKER_ASSIGN(auto descriptors, side_->claim(header.getId(), header.getDescriptors()));
    STOKER_ASSIGN(Payload body, to_payload(std::move(frames[1])));
    body.descriptors = std::move(descriptors);
    return body;
  }());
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

void Link::hung_up() {
  alive_ = false;
  loop_.after(pending_.empty() ? 0s : kLastReplies, [self = shared_from_this()] {
    self->close(fail(Code::kUnavailable, "{} stopped before it answered", self->program_));
  });
  loop_.unwatch(side_->descriptor());
}

void Link::close(const Error& reason) {
  alive_ = false;
  if (side_) {
    loop_.unwatch(side_->descriptor());
  }
  if (pulse_) {
    loop_.cancel(*pulse_);
  }
  socket_.reset();
  side_.reset();
  fail_all(reason);
}

void Link::keep_checking_pulse() {
  if (!pulse_) {
    pulse_ = loop_.after(patience_ / kPulsesPerPatience, [this] { check_pulse(); });
  }
}

void Link::check_pulse() {
  pulse_.reset();
  if (pending_.empty()) {
    silent_pulses_ = 0;
  } else if (++silent_pulses_ > kPulsesPerPatience) {
    silent_pulses_ = 0;
    fail_all(fail(Code::kTimeout, "{} has not answered for {}; see `stoker status`", program_,
                  to_string(patience_)));
  } else {
    (void)transmit(++last_id_, capnp::typeId<schema::Ping>(),
                   *Outgoing<schema::Ping::Request>().pack(), Deadline::never());
    keep_checking_pulse();
  }
}

}  // namespace stoker::rpc
