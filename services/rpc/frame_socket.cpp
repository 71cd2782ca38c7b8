#include "services/rpc/frame_socket.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <mutex>
#include <thread>

#include "common/catching.h"

namespace stoker::rpc {
namespace {

/// ZeroMQ silently hangs up on a frame above its limit. The limit is twice ours, so that a request
/// which is somewhat too large still arrives and gets an error.
constexpr Bytes kMaxFrameSize{2 * kMaxBodySize.count};
constexpr std::size_t kMaxFrames = 8;
/// How many messages are read before the loop's other work gets a turn.
constexpr int kBurst = 64;

std::shared_ptr<zmq::context_t> make_context() {
  // ZeroMQ starts OpenPGM with its first context and stops it with its last, and two threads can
  // race to do both. A context that is made first and never destroyed prevents that. It starts no
  // thread.
  [[maybe_unused]] static const auto* const first = new zmq::context_t;
  return std::make_shared<zmq::context_t>(1, 8);
}

/// ZeroMQ aborts the process if it has no descriptor for one of its pollers.
Status check_spare_descriptors() {
  std::array<Fd, 10> spare;
  for (Fd& one : spare) {
    one.reset(::eventfd(0, EFD_CLOEXEC));
    if (!one) {
      return fail_errno("cannot open a socket");
    }
  }
  return {};
}

/// ZeroMQ also aborts the process if it cannot start the two threads of a new context.
Status check_spare_threads() {
  std::array<pid_t, 3> ids{};
  Status started = catching([&] {
    std::mutex gate;
    std::array<std::jthread, ids.size()> spare;
    const std::scoped_lock closed(gate);
    for (std::size_t i = 0; i < spare.size(); ++i) {
      spare[i] = std::jthread([&gate, &id = ids[i]] {
        id = ::gettid();
        const std::scoped_lock passing(gate);
      });
    }
  });
  // A thread counts against the limit for a moment after it has been joined.
  const Deadline deadline = Deadline::after(100ms);
  for (const pid_t id : ids) {
    while (id != 0 && ::tgkill(::getpid(), id, 0) == 0 && !deadline.expired()) {
      std::this_thread::yield();
    }
  }
  return started;
}

}  // namespace

FrameSocket::FrameSocket(EventLoop& loop, zmq::socket_type type, Receiver receiver,
                         const FrameSocket* sibling)
    : loop_(loop),
      receiver_(std::move(receiver)),
      context_(sibling != nullptr ? sibling->context_ : make_context()),
      socket_(*context_, type) {
  socket_.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(kMaxFrameSize.count));
  socket_.set(zmq::sockopt::sndhwm, 0);
  socket_.set(zmq::sockopt::rcvhwm, kBurst);
  socket_.set(zmq::sockopt::linger, 0);
  // The handshake has no time limit, because a peer under SIGSTOP or a debugger is not dead.
  socket_.set(zmq::sockopt::handshake_ivl, 0);
  socket_.set(zmq::sockopt::reconnect_ivl, -1);
  if (type == zmq::socket_type::router) {
    socket_.set(zmq::sockopt::router_mandatory, true);
    socket_.set(zmq::sockopt::backlog, 4096);
    // This gives the last replies time to leave when the daemon stops.
    socket_.set(zmq::sockopt::linger, 500);
  }
}

FrameSocket::~FrameSocket() {
  // A monitor whose reader has gone would block ZeroMQ's thread.
  zmq_socket_monitor(socket_.handle(), nullptr, 0);
  loop_.unwatch(descriptor_.get());
  if (resume_) {
    loop_.cancel(*resume_);
  }
}

Result<std::unique_ptr<FrameSocket>> FrameSocket::open(
    EventLoop& loop, zmq::socket_type type, Receiver receiver,
    const std::function<void(zmq::socket_t&)>& attach, const FrameSocket* sibling) {
  STOKER_TRY(check_spare_descriptors());
  STOKER_TRY(sibling == nullptr ? check_spare_threads() : Status());
  try {
    std::unique_ptr<FrameSocket> opened(new FrameSocket(loop, type, std::move(receiver), sibling));
    STOKER_ASSIGN(opened->descriptor_, duplicate(opened->socket_.get(zmq::sockopt::fd)));
    attach(opened->socket_);
    STOKER_TRY(
        loop.watch(opened->descriptor_.get(), [self = opened.get()] { self->receive_some(); }));
    opened->receive_soon();
    return opened;
  } catch (const zmq::error_t& problem) {
    return fail(Code::kUnavailable, "cannot open a socket: {}", problem.what());
  }
}

void FrameSocket::close_without_waiting(std::unique_ptr<FrameSocket> socket) {
  if (socket) {
    auto context = socket->context_;
    socket.reset();
    // If no thread can be started, the context is destroyed on this one.
    (void)catching([&] { std::thread([last = std::move(context)] {}).detach(); });
  }
}

Status FrameSocket::bind(const std::string& address) {
  const bool is_bound = zmq_bind(socket_.handle(), address.c_str()) == 0;
  Status bound = is_bound ? Status() : fail_errno("cannot listen");
  receive_soon();  // Like a send, this can swallow the edge of a message that has arrived.
  return bound;
}

bool FrameSocket::send(Frames frames) {
  bool sent = true;
  for (std::size_t i = 0; sent && i < frames.size(); ++i) {
    const int flags = ZMQ_DONTWAIT | (i + 1 < frames.size() ? ZMQ_SNDMORE : 0);
    sent = TEMP_FAILURE_RETRY(zmq_msg_send(frames[i].handle(), socket_.handle(), flags)) >= 0;
  }
  // ZeroMQ's descriptor signals only edges, and a send can swallow one.
  receive_soon();
  return sent;
}

void FrameSocket::receive_soon() {
  if (!resume_) {
    resume_ = loop_.after(0s, [this] {
      resume_.reset();
      receive_some();
    });
  }
}

void FrameSocket::receive_some() {
  for (int count = 0; count < kBurst; ++count) {
    Frames frames;
    for (bool more = true; more;) {
      zmq::message_t frame;
      if (TEMP_FAILURE_RETRY(zmq_msg_recv(frame.handle(), socket_.handle(), ZMQ_DONTWAIT)) < 0) {
        return;
      }
      more = frame.more();
      if (frames.size() < kMaxFrames) {
        frames.push_back(std::move(frame));
      }
    }
    // The messages behind this one raise no new event, so they must be read whatever happens.
    run_or_report([&] { receiver_(std::move(frames)); });
  }
  receive_soon();
}

zmq::message_t to_frame(const Payload& payload, std::shared_ptr<void> token) {
  using Held = std::pair<std::shared_ptr<const void>, std::shared_ptr<void>>;
  const auto bytes = payload.words.asBytes();
  return {const_cast<capnp::byte*>(bytes.begin()), bytes.size(),
          [](void* /*data*/, void* held) { delete static_cast<Held*>(held); },
          new Held(payload.owner, std::move(token))};
}

Result<Payload> to_payload(zmq::message_t frame) {
  const Bytes size{frame.size()};
  if (size > kMaxBodySize) {
    return fail(Code::kInvalidArgument, "a message of {} is over the limit of {}", size,
                kMaxBodySize);
  }
  if (size.count == 0 || size.count % sizeof(capnp::word) != 0) {
    return fail(Code::kInvalidArgument, "malformed message: {} bytes long", size.count);
  }
  const std::size_t count = size.count / sizeof(capnp::word);
  const auto held = std::make_shared<zmq::message_t>(std::move(frame));
  if (reinterpret_cast<std::uintptr_t>(held->data()) % alignof(capnp::word) == 0) {
    return Payload{held, {held->data<capnp::word>(), count}, {}};
  }
  const auto words = std::make_shared<kj::Array<capnp::word>>(kj::heapArray<capnp::word>(count));
  std::memcpy(words->asBytes().begin(), held->data(), size.count);
  return Payload{words, words->asPtr(), {}};
}

}  // namespace stoker::rpc
