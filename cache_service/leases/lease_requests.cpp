#include "cache_service/leases/lease_requests.h"

namespace stoker::cache {
namespace {

using WireOutcome = schema::CacheLease::Outcome;

/// How often leases and waits are checked for expiry.
constexpr Duration kTick = 100ms;
/// How long the upstream may take to answer, beyond any wait that the request asks for.
constexpr Duration kUpstreamSlack = 1500ms;

WireOutcome outcome_of(LeaseTable::Outcome answer) {
  if (answer == LeaseTable::Outcome::kGranted) {
    return WireOutcome::GRANTED;
  }
  return answer == LeaseTable::Outcome::kAgain ? WireOutcome::AGAIN : WireOutcome::DECLINED;
}

template <class Method>
std::string address_in(const rpc::Call<Method>& call) {
  return address_of(read_key(call.request().getKey()));
}

Duration wait_in(const rpc::Call<schema::CacheLease>& call) {
  return std::chrono::milliseconds(call.request().getWaitMillis());
}

/// Registers a handler for a request about a lease. A lease makes every other builder of the key
/// wait, so a client on another host needs the right to write.
template <class Method, class Handler>
void route(rpc::Server& server, Handler handler) {
  server.handle<Method>([handler](const rpc::Call<Method>& call) {
    const KeyView key = read_key(call.request().getKey());
    const Status valid = check_key(key);
    const Status allowed = valid ? call.peer().may(rpc::Right::kWrite, key.space) : valid;
    allowed ? handler(call) : call.fail(allowed.error());
  });
  server.expose<Method>(rpc::Right::kWrite);
}

}  // namespace

LeaseRequests::LeaseRequests(const host::Context& daemon, const RequestContext& context,
                             Duration term)
    : loop_(daemon.loop), context_(context), leases_(daemon.clock, term) {
  route<schema::CacheLease>(daemon.server, [this](const LeaseCall& call) { ask(call); });
  route<schema::CacheRenew>(daemon.server, [this](const auto& call) {
    leases_.renew(address_in(call), call.request().getToken());
    call.reply();
  });
  route<schema::CacheRelease>(daemon.server, [this](const auto& call) { release(call); });
  daemon.server.on_session_end(
      [this](const rpc::Peer& peer) { leases_.end_session(peer.session); });
}

void LeaseRequests::finish(schema::CachePut::Request::Reader put, LeaseTable::Outcome outcome) {
  for (const auto item : put.getItems()) {
    if (leases_.held() == 0) {
      break;
    }
    const std::string address = address_of(read_key(item.getKey()));
    leases_.finish(address, outcome);
    for (auto at = upstream_leases_.lower_bound({address, 0});
         at != upstream_leases_.end() && at->first.first == address; ++at) {
      at->second.is_built = true;
    }
  }
  update_metrics_and_timer();
}

void LeaseRequests::release(const rpc::Call<schema::CacheRelease>& call) {
  const std::string address = address_in(call);
  if (call.request().getBuilt() && leases_.is_held_by(address, call.request().getToken())) {
    leases_.finish(address, LeaseTable::Outcome::kDeclined);
  } else {
    leases_.release(address, call.request().getToken());
  }
  update_metrics_and_timer();
  call.reply();
}

void LeaseRequests::ask(const LeaseCall& call) {
  UpstreamTier* const upstream = context_.tiers.upstream();
  if (!context_.store_manager.health()) {
    // The value could not be stored anyway, so nobody should wait for it.
    reply(call, LeaseTable::Outcome::kDeclined);
  } else if (upstream != nullptr && upstream->is_up() && !leases_.is_held(address_in(call))) {
    ask_upstream(call, *upstream);
  } else {
    ask_locally(call, wait_in(call));
  }
}

void LeaseRequests::ask_upstream(const LeaseCall& call, UpstreamTier& upstream) {
  rpc::Request<schema::CacheLease> request;
  write_key(key_at(address_in(call)), request->initKey());
  request->setToken(call.request().getToken());
  request->setWaitMillis(call.request().getWaitMillis());
  upstream.channel().send<schema::CacheLease>(
      request, Deadline::after(wait_in(call) + kUpstreamSlack),
      [this, &loop = loop_, call](const Result<rpc::Reply<schema::CacheLease>>& answer) {
        loop.post([this, call, answer] { on_upstream_answer(call, answer); });
      });
}

void LeaseRequests::on_upstream_answer(const LeaseCall& call,
                                       const Result<rpc::Reply<schema::CacheLease>>& answer) {
  const WireOutcome outcome = answer ? (*answer)->getOutcome() : WireOutcome::DECLINED;
  if (!answer &&
      (answer.error().code == Code::kTimeout || answer.error().code == Code::kUnavailable)) {
    context_.tiers.upstream()->set_health(answer.error());
  }
  if (outcome == WireOutcome::GRANTED) {
    const Duration period = std::chrono::milliseconds((*answer)->getRenewMillis());
    upstream_leases_.insert_or_assign({address_in(call), call.request().getToken()},
                                      Renewal{period, Deadline::after(period)});
  }
  if (outcome == WireOutcome::AGAIN || call.abandoned()) {
    reply(call, LeaseTable::Outcome::kAgain);
    update_metrics_and_timer();
  } else {
    ask_locally(call, Duration::zero());
  }
}

void LeaseRequests::ask_locally(const LeaseCall& call, Duration wait) {
  // A client that waits here behind a local holder has not been granted the upstream's lease. If
  // the local lease passes to it, it gives that up and asks again, this time through the upstream.
  const UpstreamTier* const upstream = context_.tiers.upstream();
  const std::string address = address_in(call);
  const bool must_ask_again = upstream != nullptr && upstream->is_up() &&
                              leases_.is_held(address) &&
                              !leases_.is_held_by(address, call.request().getToken());
  const auto answered = [this, call, address, must_ask_again](LeaseTable::Outcome answer) {
    if (answer != LeaseTable::Outcome::kGranted || !must_ask_again) {
      reply(call, answer);
      return;
    }
    loop_.post([this, call, address] {
      leases_.release(address, call.request().getToken());
      reply(call, LeaseTable::Outcome::kAgain);
    });
  };
  leases_.ask(address, {call.peer().session, call.request().getToken(), answered}, wait);
  update_metrics_and_timer();
}

void LeaseRequests::reply(const LeaseCall& call, LeaseTable::Outcome answer) const {
  const auto renewal = std::chrono::duration_cast<std::chrono::milliseconds>(leases_.term() / 4);
  LeaseCall::Reply message;
  message->setOutcome(outcome_of(answer));
  message->setRenewMillis(static_cast<std::uint32_t>(renewal.count()));
  call.reply(std::move(message));
}

template <class Method>
void LeaseRequests::tell_upstream(const UpstreamLease& lease, rpc::Request<Method> request) {
  write_key(key_at(lease.first), request->initKey());
  request->setToken(lease.second);
  context_.tiers.upstream()->channel().send<Method>(request, Deadline::after(kUpstreamSlack),
                                                    [](const auto&) {});
}

void LeaseRequests::renew_or_release_upstream() {
  for (auto at = upstream_leases_.begin(); at != upstream_leases_.end();) {
    auto& [lease, renewal] = *at;
    if (!leases_.is_held_by(lease.first, lease.second) &&
        !context_.tiers.is_queued_for_upstream(lease.first)) {
      rpc::Request<schema::CacheRelease> request;
      request->setBuilt(renewal.is_built);
      tell_upstream<schema::CacheRelease>(lease, std::move(request));
      at = upstream_leases_.erase(at);
      continue;
    }
    if (renewal.next.expired()) {
      tell_upstream<schema::CacheRenew>(lease);
      renewal.next = Deadline::after(renewal.period);
    }
    ++at;
  }
}

void LeaseRequests::update_metrics_and_timer() {
  context_.metrics.leases.Set(static_cast<double>(leases_.held()));
  context_.metrics.waiters.Set(static_cast<double>(leases_.waiting()));
  // The timer runs only while there are leases, so that an idle daemon sleeps.
  if ((leases_.held() > 0 || !upstream_leases_.empty()) && !std::exchange(ticking_, true)) {
    loop_.after(kTick, [this] {
      ticking_ = false;
      leases_.expire();
      renew_or_release_upstream();
      update_metrics_and_timer();
    });
  }
}

}  // namespace stoker::cache
