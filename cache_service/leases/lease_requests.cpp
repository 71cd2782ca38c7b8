#include "cache_service/leases/lease_requests.h"

namespace stoker::cache {
namespace {

using Verdict = schema::CacheLease::Outcome;

constexpr Duration kTick = 100ms;
/// How much longer than the wait that it was given the upstream may take.
constexpr Duration kUpstreamSlack = 1500ms;

Verdict outcome_of(Leases::Answer answer) {
  if (answer == Leases::Answer::kGranted) {
    return Verdict::GRANTED;
  }
  return answer == Leases::Answer::kAgain ? Verdict::AGAIN : Verdict::DECLINED;
}

template <class Method>
std::string address_in(const rpc::Call<Method>& call) {
  return address_of(read_key(call.request().getKey()));
}

Duration wait_in(const rpc::Call<schema::CacheLease>& call) {
  return std::chrono::milliseconds(call.request().getWaitMillis());
}

/// A lease holds up every other builder, so it takes the right to write.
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

LeaseDesk::LeaseDesk(const host::Context& context, const Backend& backend, Duration term)
    : loop_(context.loop), backend_(backend), leases_(context.clock, term) {
  route<schema::CacheLease>(context.server, [this](const Ask& call) { ask(call); });
  route<schema::CacheRenew>(context.server, [this](const auto& call) {
    leases_.renew(address_in(call), call.request().getToken());
    call.reply();
  });
  route<schema::CacheRelease>(context.server, [this](const auto& call) { release(call); });
  context.server.on_session_end(
      [this](const rpc::Peer& peer) { leases_.end_session(peer.session); });
}

void LeaseDesk::settle(schema::CachePut::Request::Reader put, Leases::Answer verdict) {
  for (const auto item : put.getItems()) {
    if (leases_.held() == 0) {
      break;
    }
    const std::string address = address_of(read_key(item.getKey()));
    leases_.settle(address, verdict);
    for (auto at = borrowed_.lower_bound({address, 0});
         at != borrowed_.end() && at->first.first == address; ++at) {
      at->second.is_built = true;
    }
  }
  changed();
}

void LeaseDesk::release(const rpc::Call<schema::CacheRelease>& call) {
  const std::string address = address_in(call);
  if (call.request().getBuilt() && leases_.is_held_by(address, call.request().getToken())) {
    leases_.settle(address, Leases::Answer::kDeclined);
  } else {
    leases_.release(address, call.request().getToken());
  }
  changed();
  call.reply();
}

void LeaseDesk::ask(const Ask& call) {
  Upstream* const upstream = backend_.tiers.upstream();
  if (!backend_.keeper.health()) {
    reply(call, Leases::Answer::kDeclined);
  } else if (upstream != nullptr && upstream->is_up() && !leases_.is_held(address_in(call))) {
    ask_upstream(call, *upstream);
  } else {
    ask_here(call, wait_in(call));
  }
}

void LeaseDesk::ask_upstream(const Ask& call, Upstream& upstream) {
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

void LeaseDesk::on_upstream_answer(const Ask& call,
                                   const Result<rpc::Reply<schema::CacheLease>>& answer) {
  const Verdict outcome = answer ? (*answer)->getOutcome() : Verdict::DECLINED;
  if (!answer &&
      (answer.error().code == Code::kTimeout || answer.error().code == Code::kUnavailable)) {
    backend_.tiers.upstream()->note(answer.error());
  }
  if (outcome == Verdict::GRANTED) {
    const Duration period = std::chrono::milliseconds((*answer)->getRenewMillis());
    borrowed_.insert_or_assign({address_in(call), call.request().getToken()},
                               Renewal{period, Deadline::after(period)});
  }
  if (outcome == Verdict::AGAIN || call.abandoned()) {
    reply(call, Leases::Answer::kAgain);
    changed();
  } else {
    ask_here(call, Duration::zero());
  }
}

void LeaseDesk::ask_here(const Ask& call, Duration wait) {
  // A lease that passes to a waiter here is not the upstream's, so that one must ask again.
  const Upstream* const upstream = backend_.tiers.upstream();
  const std::string address = address_in(call);
  const bool must_ask_again = upstream != nullptr && upstream->is_up() &&
                              leases_.is_held(address) &&
                              !leases_.is_held_by(address, call.request().getToken());
  const auto answered = [this, call, address, must_ask_again](Leases::Answer answer) {
    if (answer != Leases::Answer::kGranted || !must_ask_again) {
      reply(call, answer);
      return;
    }
    loop_.post([this, call, address] {
      leases_.release(address, call.request().getToken());
      reply(call, Leases::Answer::kAgain);
    });
  };
  leases_.ask(address, {call.peer().session, call.request().getToken(), answered}, wait);
  changed();
}

void LeaseDesk::reply(const Ask& call, Leases::Answer answer) const {
  const auto renewal = std::chrono::duration_cast<std::chrono::milliseconds>(leases_.term() / 4);
  Ask::Reply message;
  message->setOutcome(outcome_of(answer));
  message->setRenewMillis(static_cast<std::uint32_t>(renewal.count()));
  call.reply(std::move(message));
}

template <class Method>
void LeaseDesk::tell_upstream(const Borrowed& lease, rpc::Request<Method> request) {
  write_key(key_at(lease.first), request->initKey());
  request->setToken(lease.second);
  backend_.tiers.upstream()->channel().send<Method>(request, Deadline::after(kUpstreamSlack),
                                                    [](const auto&) {});
}

void LeaseDesk::tend_borrowed() {
  for (auto at = borrowed_.begin(); at != borrowed_.end();) {
    auto& [lease, renewal] = *at;
    if (!leases_.is_held_by(lease.first, lease.second) &&
        !backend_.tiers.is_passing_upstream(lease.first)) {
      rpc::Request<schema::CacheRelease> request;
      request->setBuilt(renewal.is_built);
      tell_upstream<schema::CacheRelease>(lease, std::move(request));
      at = borrowed_.erase(at);
      continue;
    }
    if (renewal.next.expired()) {
      tell_upstream<schema::CacheRenew>(lease);
      renewal.next = Deadline::after(renewal.period);
    }
    ++at;
  }
}

void LeaseDesk::changed() {
  backend_.meters.leases.Set(static_cast<double>(leases_.held()));
  backend_.meters.waiters.Set(static_cast<double>(leases_.waiting()));
  // It ticks only while there are leases, so that an idle daemon sleeps.
  if ((leases_.held() > 0 || !borrowed_.empty()) && !std::exchange(ticking_, true)) {
    loop_.after(kTick, [this] {
      ticking_ = false;
      leases_.expire();
      tend_borrowed();
      changed();
    });
  }
}

}  // namespace stoker::cache
