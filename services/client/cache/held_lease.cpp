#include "services/client/cache/held_lease.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <tuple>

#include "common/catching.h"
#include "common/random.h"

namespace stoker::cache {

template <class Method>
rpc::Request<Method> Lease::Held::request() const {
  rpc::Request<Method> request;
  write_key({space_, name_}, request->initKey());
  request->setToken(token_);
  return request;
}

Lease::Held::Held(std::shared_ptr<Connection> connection, const KeyView& key)
    : connection_(std::move(connection)),
      space_(key.space),
      name_(key.name),
      token_(random_u64()),
      owner_(getpid()) {}

Lease::Held::~Held() {
  run_or_report([this] {
    auto release = request<schema::CacheRelease>();
    connection_->notify<schema::CacheRelease>(release);
  });
}

Result<Lease::Held::Answer> Lease::Held::ask(std::chrono::milliseconds wait) {
  auto lease = request<schema::CacheLease>();
  lease->setWaitMillis(static_cast<std::uint32_t>(wait.count()));
  STOKER_ASSIGN(const auto reply, connection_->call<schema::CacheLease>(lease, wait));
  if (reply->getOutcome() == Answer::GRANTED) {
    const Duration period = std::max(std::chrono::milliseconds(reply->getRenewMillis()), 10ms);
    // If the thread cannot be started, the lease expires. At worst, another client builds the value
    // too.
    (void)catching([&] {
      renewer_ = std::jthread([this, period](const std::stop_token& stop) { renew(stop, period); });
    });
  }
  return reply->getOutcome();
}

bool Lease::Held::inherited_by_fork() const { return owner_ != getpid(); }

void Lease::Held::renew(const std::stop_token& stop, Duration period) {
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
    run_or_report([this] {
      auto renewal = request<schema::CacheRenew>();
      connection_->notify<schema::CacheRenew>(renewal);
    });
  }
}

Lease::Lease() = default;
Lease::Lease(Lease&&) noexcept = default;
Lease::~Lease() { release(); }

Lease& Lease::operator=(Lease&& other) noexcept {
  if (this != &other) {
    release();
    held_ = std::move(other.held_);
  }
  return *this;
}

void Lease::release() {
  if (held_ && held_->inherited_by_fork()) {
    // The object is leaked on purpose. Destroying it would join a thread that exists only in the
    // parent, and would release the parent's lease.
    std::ignore = held_.release();
  }
  held_.reset();
}

}  // namespace stoker::cache
