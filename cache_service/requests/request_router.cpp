#include "cache_service/requests/request_router.h"

#include <algorithm>

#include "common/catching.h"
#include "common/resources.h"
#include "services/host/trace.h"

namespace stoker::cache {
namespace {

/// The longest that a lookup waits for the tiers, however distant its deadline.
constexpr Duration kLongestReadThrough = 8s;
constexpr std::size_t kMostQueuedRequests = 4096;

/// A client on another host needs the right to read in the namespace of every key.
Status authorize(const rpc::Peer& peer, capnp::List<schema::CacheKey>::Reader keys) {
  for (const auto key : keys) {
    STOKER_TRY(peer.may(rpc::Right::kRead, rpc::view(key.getSpace())));
  }
  return {};
}

Status authorize(const rpc::Peer& peer, capnp::List<schema::CachePut::Item>::Reader items) {
  for (const auto item : items) {
    STOKER_TRY(peer.may(rpc::Right::kWrite, rpc::view(item.getKey().getSpace())));
    if (peer.remote() && item.getPin()) {
      return fail(Code::kPermissionDenied, "pinning is for the daemon's own host");
    }
  }
  return {};
}

/// Whether this daemon sent the request, which happens if it is configured as its own upstream.
bool is_from_self(const Tiers& tiers, schema::CacheGet::Request::Reader request) {
  return tiers.upstream() != nullptr && request.getOrigin() == tiers.upstream()->origin();
}

/// A cache never sends `CacheContains` to its upstream.
bool is_from_self(const Tiers& /*tiers*/, schema::CacheContains::Request::Reader /*request*/) {
  return false;
}

}  // namespace

RequestRouter::RequestRouter(const host::Context& daemon, const RequestContext& context,
                             LeaseRequests& leases)
    : loop_(daemon.loop),
      context_(context),
      leases_(leases),
      readers_(std::clamp<std::size_t>(usable_cpus(), 4, 16)),
      writers_(std::clamp<std::size_t>(usable_cpus() / 2, 2, 4)) {
  rpc::Server& server = daemon.server;
  server.handle<schema::CacheGet>([this](const auto& call) { accept_lookup(call); });
  server.handle<schema::CacheContains>([this](const auto& call) { accept_lookup(call); });
  server.handle<schema::CachePut>([this](const auto& call) { accept_put(call); });
  server.expose<schema::CacheGet>(rpc::Right::kRead);
  server.expose<schema::CacheContains>(rpc::Right::kRead);
  server.expose<schema::CachePut>(rpc::Right::kWrite);

  route_local<schema::CacheStats>(server, readers_);
  route_local<schema::CacheList>(server, operators_);
  route_local<schema::CacheSweep>(server, operators_);
  route_local<schema::CacheSync>(server, operators_);
  route_local<schema::CacheExplain>(server, operators_);
}

/// A lookup starts here, on the event loop, which only checks that it is allowed.
template <class Method>
void RequestRouter::accept_lookup(const rpc::Call<Method>& call) {
  if (const Status allowed = authorize(call.peer(), call.request().getKeys()); !allowed) {
    call.fail(allowed.error());
  } else if (is_from_self(context_.tiers, call.request())) {
    call.fail(fail(Code::kInvalidArgument, "cache.upstream is this very cache"));
  } else {
    readers_.submit(call, [this, call] { read_through(call); });
  }
}

/// Next, a reader's thread has the tiers copy into the store any keys that it lacks. The thread
/// does not wait for them. The lookup goes on when they finish, or shortly before its caller would
/// give up. A value that arrives after that is still stored, and serves the next lookup.
template <class Method>
void RequestRouter::read_through(const rpc::Call<Method>& call) {
  std::vector<TierEntry> absent = context_.tiers.empty()
                                      ? std::vector<TierEntry>()
                                      : find_absent(context_, call.request().getKeys());
  if (absent.empty()) {
    answer(call);
    return;
  }
  // The timer and the tiers both call this on the event loop, and only the first call counts.
  const auto resume = [this, held = std::make_shared<std::optional<rpc::Call<Method>>>(call)] {
    if (const auto taken = std::exchange(*held, std::nullopt)) {
      readers_.submit(*taken, [this, taken] { answer(*taken); });
    }
  };
  const Duration wait = std::min(call.deadline().remaining() / 4 * 3, kLongestReadThrough);
  loop_.post([&loop = loop_, resume, wait] { loop.after(wait, resume); });
  context_.tiers.read_through(std::move(absent), call.id(),
                              [&loop = loop_, resume] { loop.post(resume); });
}

/// Last, the request is answered from this host's store alone.
template <class Method>
void RequestRouter::answer(const rpc::Call<Method>& call) {
  if (!call.abandoned()) {
    const trace::Span span("serve", call.id());
    call.finish(serve(context_, call));
  }
}

void RequestRouter::accept_put(const rpc::Call<schema::CachePut>& call) {
  if (const Status allowed = authorize(call.peer(), call.request().getItems()); !allowed) {
    call.fail(allowed.error());
  } else {
    writers_.submit(call, [this, call] { store_and_answer(call); });
  }
}

/// Unlike `answer`, this serves an abandoned call too: a value is worth storing even if its writer
/// has stopped waiting.
void RequestRouter::store_and_answer(const rpc::Call<schema::CachePut>& call) {
  const trace::Span span("store", call.id());
  auto reply = catching([&] { return serve(context_, call); });
  // Clients that wait for these keys are told to look them up again. If the put failed, they are
  // declined instead, or each in turn would take the lease and build a value that cannot be stored.
  const auto outcome = reply ? LeaseTable::Outcome::kAgain : LeaseTable::Outcome::kDeclined;
  loop_.post([this, call, outcome] { leases_.finish(call.request(), outcome); });
  call.finish(std::move(reply));
}

template <class Method>
void RequestRouter::route_local(rpc::Server& server, WorkQueue& queue) {
  server.handle<Method>([this, &queue](const rpc::Call<Method>& call) {
    queue.submit(call, [this, call] { answer(call); });
  });
}

void RequestRouter::run_in_background(std::function<void()> work) {
  operators_.submit(std::move(work));
}

void RequestRouter::run_behind_puts(std::function<void()> work) {
  writers_.threads.submit(std::move(work));
}

bool RequestRouter::WorkQueue::submit(std::function<void()> work) {
  if (queued >= kMostQueuedRequests) {
    return false;
  }
  ++queued;
  threads.submit([this, work = std::move(work)] {
    --queued;
    work();
  });
  return true;
}

template <class Method>
void RequestRouter::WorkQueue::submit(const rpc::Call<Method>& call, std::function<void()> work) {
  const auto work_or_fail = [call, work = std::move(work)] {
    if (const Status worked = catching(work); !worked) {
      call.fail(worked.error());
    }
  };
  if (!submit(work_or_fail)) {
    call.fail(fail(Code::kOverloaded, "stoker-cache has {} requests queued; try again later",
                   kMostQueuedRequests));
  }
}

}  // namespace stoker::cache
