#include "services/rpc/channel.h"

#include <unistd.h>

#include <csignal>
#include <mutex>
#include <thread>

#include "common/catching.h"
#include "services/rpc/link.h"
#include "services/rpc/recall.h"

namespace stoker::rpc {
namespace {

constexpr Duration kRecallTime = 5s;

bool nothing_listens(const Error& error) {
  return error.code == Code::kNotFound || error.code == Code::kUnavailable;
}

}  // namespace

/// The channel's thread and its current link, in one process.
class Channel::Impl {
 public:
  explicit Impl(std::unique_ptr<EventLoop> loop)
      : loop_(std::move(loop)), thread_([this] {
          // Block every signal here, so that the program's own threads get them.
          sigset_t all;
          ::sigfillset(&all);
          ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
          loop_->run();
        }) {}

  ~Impl() {
    loop_->post([this] {
      closing_ = true;
      for (const std::weak_ptr<Link>& opened : links_) {
        if (const auto link = opened.lock()) {
          link->close({Code::kCancelled, "the client was closed"});
        }
      }
    });
    loop_->stop();
  }

  bool inherited() const { return owner_ != ::getpid(); }
  EventLoop& loop() { return *loop_; }

  std::shared_ptr<Link> live_link() {
    const std::scoped_lock lock(mutex_);
    return link_ && link_->alive() ? link_ : nullptr;
  }

  Result<std::shared_ptr<Link>> connect(const ChannelOptions& options, Deadline deadline) {
    if (options.retire_outdated && !closing_ && !live_link()) {
      STOKER_TRY(options.retire_outdated(deadline));
    }
    Result<std::shared_ptr<Link>> link = dial(options);
    if (!link && nothing_listens(link.error()) && !options.start_daemon && !options.remote) {
      STOKER_TRY(recall(options.endpoint, std::min(deadline, Deadline::after(kRecallTime))));
      link = dial(options);
    }
    // No lock is held while the daemon starts, so no other caller waits past its own deadline for
    // it.
    if (!link && nothing_listens(link.error()) && options.start_daemon) {
      STOKER_TRY(options.start_daemon(deadline));
      link = dial(options);
    }
    if (link) {
      return link;
    }
    const Endpoint& endpoint = options.endpoint;
    return nothing_listens(link.error())
               ? fail(Code::kUnavailable, "stoker-{} is not running in {}; `stoker up` starts it",
                      endpoint.name, endpoint.directory)
               : within("stoker-" + endpoint.name, link.error());
  }

 private:
  Result<std::shared_ptr<Link>> dial(const ChannelOptions& options) {
    if (closing_) {
      return fail(Code::kCancelled, "the client was closed");
    }
    const std::scoped_lock lock(mutex_);
    if (!link_ || !link_->alive()) {
      STOKER_ASSIGN(link_, Link::dial(*loop_, options));
      loop_->post([this, link = link_] {
        std::erase_if(links_, [](const auto& earlier) { return earlier.expired(); });
        links_.push_back(link);
        link->open();
      });
    }
    return link_;
  }

  const pid_t owner_ = ::getpid();
  std::unique_ptr<EventLoop> loop_;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;
  std::shared_ptr<Link> link_;
  /// The current link, and earlier ones that still wait for their last replies. Only the loop's
  /// thread may use this.
  std::vector<std::weak_ptr<Link>> links_;
  std::jthread thread_;
};

Channel::Channel(ChannelOptions options) : options_(std::move(options)) {}

Channel::~Channel() {
  if (const Impl* impl = impl_; impl != nullptr && !impl->inherited()) {
    delete impl;
  }
}

Result<Channel::Impl*> Channel::impl() {
  Impl* current = impl_;
  if (current != nullptr && !current->inherited()) {
    return current;
  }
  STOKER_ASSIGN(auto loop, EventLoop::create());
  std::unique_ptr<Impl> fresh;
  STOKER_TRY(catching([&] { fresh = std::make_unique<Impl>(std::move(loop)); }));
  return impl_.compare_exchange_strong(current, fresh.get()) ? fresh.release() : current;
}

Result<std::uint64_t> Channel::connect(Deadline deadline) {
  STOKER_ASSIGN(Impl * state, impl());
  STOKER_ASSIGN(const auto link, state->connect(options_, deadline));
  return link->session();
}

std::uint64_t Channel::session() const {
  Impl* state = impl_;
  const auto link = state != nullptr && !state->inherited() ? state->live_link() : nullptr;
  return link ? link->session() : 0;
}

void Channel::exchange(std::uint64_t method, Result<Payload> payload, Deadline deadline,
                       Completion done) {
  const ThreadTime called = this_thread_now();
  const Status queued = [&]() -> Status {
    STOKER_TRY(payload);
    STOKER_ASSIGN(Impl * state, impl());
    STOKER_ASSIGN(auto link, state->connect(options_, deadline));
    state->loop().post([link = std::move(link), method, deadline, called, done = std::move(done),
                        body = std::make_shared<Payload>(*std::move(payload))]() mutable {
      link->exchange(method, *body, deadline, called, std::move(done));
    });
    return {};
  }();
  if (!queued) {
    done(queued.error());  // NOLINT(bugprone-use-after-move): moved only on success.
  }
}

}  // namespace stoker::rpc
