#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>

#include "common/clock.h"
#include "services/rpc/access.h"
#include "services/rpc/message.h"

namespace stoker::rpc {

/// One connection of one client process. Never reused while the daemon lives.
enum class SessionId : std::uint64_t {};

/// Identifies a request in traces, among all that this host's daemons get. Zero stands for no
/// request.
enum class RequestId : std::uint64_t {};

/// The thread of a client that handled a request at some stage, and when it did. Traces show it.
struct ThreadTime {
  pid_t thread = 0;
  Instant at{};
};

/// Who is calling, as the kernel or the CURVE handshake tells it.
struct Peer {
  SessionId session{};
  uid_t uid = 0;
  pid_t pid = 0;
  /// Set only for a client on another host, which has no uid or pid here and gets no descriptors.
  std::shared_ptr<const Grant> grant{};

  bool remote() const { return grant != nullptr; }
  /// Fails with `PermissionDenied` if the peer is on another host and lacks the right in that cache
  /// namespace.
  Status may(Right right, std::string_view space) const {
    if (remote() && !grant->allows(right, space)) {
      return fail(Code::kPermissionDenied, "the key {} may not {} in namespace {}", grant->name,
                  name_of(right), space);
    }
    return {};
  }
};

/// Carries the answer to one request back to its caller. Only the first answer is sent. If this is
/// destroyed unanswered, the caller gets `Unavailable`. Thread-safe.
class Responder {
 public:
  virtual ~Responder() = default;
  virtual void answer(Result<Payload> outcome) = 0;
  virtual const Peer& peer() const = 0;
  virtual RequestId id() const = 0;
  virtual Deadline deadline() const = 0;
  virtual bool abandoned() const = 0;
};

/// A request being served. Copies are cheap and share it; any thread may answer, at any time.
template <class Method>
class Call {
 public:
  using Reply = Outgoing<typename Method::Reply>;

  Call(Incoming<typename Method::Request> request, std::shared_ptr<Responder> responder)
      : request_(std::move(request)), responder_(std::move(responder)) {}

  typename Method::Request::Reader request() const { return request_.get(); }
  std::vector<Fd> take_descriptors() const { return request_.take_descriptors(); }
  const Peer& peer() const { return responder_->peer(); }
  RequestId id() const { return responder_->id(); }
  Deadline deadline() const { return responder_->deadline(); }
  /// Whether the caller has gone, or its deadline has passed.
  bool abandoned() const { return responder_->abandoned(); }

  void reply(Reply message = {}) const { responder_->answer(message.pack()); }
  void fail(Error error) const { responder_->answer(std::move(error)); }
  /// Replies or fails, as the outcome says.
  void finish(Result<Reply> outcome) const {
    outcome ? reply(*std::move(outcome)) : fail(outcome.error());
  }
  void finish(const Status& outcome) const { outcome ? reply() : fail(outcome.error()); }

 private:
  Incoming<typename Method::Request> request_;
  std::shared_ptr<Responder> responder_;
};

}  // namespace stoker::rpc
