#pragma once

#include <memory>
#include <optional>

#include "services/client/cache/transfer_buffer.h"
#include "services/rpc/channel.h"
#include "services/stack/circuit_breaker.h"

namespace stoker::cache {

/// A channel to the cache, with the timeout and the circuit breaker that keep a sick cache from
/// holding up a job. It connects on first use. Thread-safe, and usable after `fork`.
class Connection {
 public:
  /// Whether calls go through the circuit breaker. With `kNone`, every call tries the daemon.
  enum class Guard : std::uint8_t { kBreaker, kNone };

  /// How long clients leave a cache alone after it has failed to answer.
  static constexpr CircuitBreaker::Pauses kPauses{.first = 1s, .longest = 60s};

  Connection(const rpc::ChannelOptions& options, Duration timeout, Guard guard);

  /// Sends a request, with `buffer` attached if there is one, and waits for the timeout plus
  /// `extra`. If the daemon dies meanwhile, the request is sent once more, which is safe for every
  /// method of the cache. While the breaker is tripped, it fails at once with `Unavailable`.
  template <class Method>
  Result<rpc::Reply<Method>> call(rpc::Request<Method>& request, Duration extra = {},
                                  TransferBuffer* buffer = nullptr) {
    STOKER_TRY(admit());
    const Deadline deadline = Deadline::after(timeout_ + extra);
    const auto attempt = [&]() -> Result<rpc::Reply<Method>> {
      if (buffer != nullptr) {
        STOKER_ASSIGN(Fd descriptor, duplicate(buffer->memory.descriptor()));
        request.attach(std::move(descriptor));
      }
      return channel_.call<Method>(request, deadline);
    };
    STOKER_TRY(connect());
    auto reply = attempt();
    if (!reply && reply.error().code == Code::kUnavailable) {
      if (buffer != nullptr) {
        buffer->reusable = false;
      }
      reply = attempt();
    }
    if (!reply) {
      report_failure(reply.error());
    }
    return reply;
  }

  /// Sends a request without waiting for the answer. Does nothing unless already connected.
  template <class Method>
  void notify(rpc::Request<Method>& request) {
    if (channel_.session() != 0) {
      channel_.send<Method>(request, Deadline::after(timeout_), [](const auto&) {});
    }
  }

  TransferBuffers& buffers() { return buffers_; }

 private:
  Status admit();
  bool probe();
  Status connect();
  void report_failure(const Error& error);

  rpc::Channel channel_;
  const Duration timeout_;
  std::optional<CircuitBreaker> breaker_;
  TransferBuffers buffers_;
};

}  // namespace stoker::cache
