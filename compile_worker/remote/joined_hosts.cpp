#include "compile_worker/remote/joined_hosts.h"

#include <algorithm>
#include <unordered_map>

#include "common/random.h"
#include "services/contracts/compile/build_messages.h"
#include "services/host/log.h"

namespace stoker::compile {
namespace {

using Borrow = rpc::Call<schema::CompileBorrow>;
using Fetch = rpc::Call<schema::CompileFetch>;
using Renew = rpc::Call<schema::CompileRenew>;
using Deliver = rpc::Call<schema::CompileDeliver>;

/// An assignment ends if its host does not renew it for this long.
constexpr Duration kAssignmentTerm = 4s;
constexpr Bytes kFetchBatch = mebibytes(8);

/// Reads the inputs with these digests, in order, and stops once it has `kFetchBatch` of them.
Result<std::vector<std::string>> read_inputs(const ReadyBuild& ready,
                                             const std::vector<Digest>& digests) {
  std::unordered_map<Digest, Path> files;
  for (const InputTree* tree : {ready.headers.get(), ready.libraries.get()}) {
    for (const auto& [name, digest] : tree->manifest) {
      files.emplace(digest, tree->directory.path() / name);
    }
  }
  std::vector<std::string> contents;
  Bytes size;
  for (auto digest = digests.begin(); digest != digests.end() && size < kFetchBatch; ++digest) {
    if (*digest == ready.spec.headers) {
      contents.push_back(pack_manifest(ready.headers->manifest));
    } else if (*digest == ready.spec.libraries) {
      contents.push_back(pack_manifest(ready.libraries->manifest));
    } else if (files.contains(*digest)) {
      STOKER_ASSIGN(contents.emplace_back(),
                    read_file(local_file_system(), files.at(*digest), kMaxFileSize));
    } else {
      return fail(Code::kNotFound, "{} is not one of the build's inputs", digest->hex());
    }
    size += Bytes{contents.back().size()};
  }
  return contents;
}

Result<Product> outcome_of(const Deliver& call) {
  const auto code = static_cast<Code>(call.request().getErrorCode());
  if (call.request().getErrorCode() == 0) {
    return unpack_product(rpc::view(call.request().getProduct()));
  }
  const std::string_view message = rpc::view(call.request().getErrorMessage());
  if (code == Code::kCompileError) {
    return Error{code, std::string(message)};
  }
  // `Overloaded` means that the host is full or shutting down, so another host may still be tried.
  // After any other error, the scheduler keeps the build on this host.
  return fail(code == Code::kOverloaded ? Code::kUnavailable : Code::kUnsupported,
              "{} gave the build back: {}", call.peer().grant->name, message);
}

}  // namespace

/// A host's unanswered request for work, with the toolchains that the host has and lacks. If it is
/// destroyed unanswered, it replies with nothing, which makes the host ask again.
class JoinedHosts::FreeWorker {
 public:
  FreeWorker(Borrow call, std::vector<Digest> have, std::vector<Digest> lack)
      : call_(std::move(call)), have_(std::move(have)), lack_(std::move(lack)) {}
  FreeWorker(const FreeWorker&) = delete;
  FreeWorker& operator=(const FreeWorker&) = delete;
  ~FreeWorker() { call_.reply(); }

  const Borrow& call() const { return call_; }
  bool has(const ToolchainName& name) const { return std::ranges::count(have_, name.digest) > 0; }
  bool has_looked_for(const ToolchainName& name) const {
    return has(name) || std::ranges::count(lack_, name.digest) > 0;
  }

 private:
  Borrow call_;
  std::vector<Digest> have_;
  std::vector<Digest> lack_;
};

JoinedHosts::JoinedHosts(host::Metrics& metrics)
    : joined_(metrics.gauge("stoker_compile_joined_hosts", "Hosts that have joined this pool.")),
      assigned_(
          metrics.counter("stoker_compile_jobs_lent_total", "Builds given to joined hosts.")) {}

void JoinedHosts::serve(rpc::Server& server, Scheduler& scheduler, BuildPreparer& preparer) {
  server.handle<schema::CompileBorrow>([this, &scheduler](const Borrow& call) {
    if (const Status taken = add_free_worker(call); !taken) {
      call.fail(taken.error());
    }
    assign_builds(scheduler);
  });
  server.handle<schema::CompileFetch>([this, &preparer](const Fetch& call) {
    preparer.submit([this, call] { call.finish(fetch(call)); },
                    [call](const Error& why) { call.fail(why); });
  });
  server.handle<schema::CompileRenew>([this](const Renew& call) { renew(call); });
  server.handle<schema::CompileDeliver>([this](const Deliver& call) { deliver(call); });
  server.expose<schema::CompileBorrow>(rpc::Right::kBuild);
  server.expose<schema::CompileFetch>(rpc::Right::kBuild);
  server.expose<schema::CompileRenew>(rpc::Right::kBuild);
  server.expose<schema::CompileDeliver>(rpc::Right::kBuild);
  server.on_session_end([this](const rpc::Peer& peer) { forget(peer); });
}

Status JoinedHosts::add_free_worker(const Borrow& call) {
  const rpc::Peer& peer = call.peer();
  // What a host delivers is cached in the requester's namespace, whichever that is, and is then run
  // by that namespace's readers. So its CURVE key must be trusted to write in all of them.
  if (!peer.remote() || !peer.grant->allows(rpc::Right::kWrite) || !peer.grant->spaces.empty()) {
    return fail(Code::kPermissionDenied,
                "to join a pool, a key needs the rights build,write there, in all namespaces");
  }
  STOKER_ASSIGN(auto have, read_digests(call.request().getHave()));
  STOKER_ASSIGN(auto lack, read_digests(call.request().getLack()));
  if (!hosts_.contains(peer.session)) {
    log::info("{} has joined", peer.grant->name);
  }
  hosts_[peer.session] = std::make_shared<FreeWorker>(call, std::move(have), std::move(lack));
  if (call.request().getPrompt()) {
    hosts_[peer.session].reset();
  }
  joined_.Set(static_cast<double>(hosts_.size()));
  return {};
}

void JoinedHosts::assign_builds(Scheduler& scheduler) {
  {
    const std::scoped_lock lock(mutex_);
    for (const rpc::SessionId session : std::exchange(unresponsive_, {})) {
      if (const auto host = hosts_.find(session); host != hosts_.end()) {
        host->second.reset();
      }
    }
  }
  for (auto& [session, waiting] : hosts_) {
    const std::shared_ptr<FreeWorker> worker = waiting;
    if (!worker) {
      continue;
    }
    const auto is_new = [&](const ToolchainName& name) { return !worker->has_looked_for(name); };
    const auto fits = [&](const ToolchainName& name) { return worker->has(name); };
    if (const ToolchainName* name = scheduler.find_for_remote(is_new)) {
      Borrow::Reply reply;
      write_toolchain(*name, reply->initLookFor());
      worker->call().reply(std::move(reply));
      waiting.reset();
    } else if (scheduler.find_for_remote(fits) != nullptr) {
      scheduler.start_remotely(
          fits, [this, worker](const auto& ready, const auto& limits, const auto& stop) {
            return build_remotely(*worker, ready, limits, stop);
          });
      waiting.reset();
    }
  }
}

Result<Product> JoinedHosts::build_remotely(const FreeWorker& worker,
                                            const std::shared_ptr<const ReadyBuild>& ready,
                                            const BuildLimits& limits,
                                            const std::stop_token& stop) {
  const rpc::Peer& peer = worker.call().peer();
  const std::uint64_t id = random_u64();
  Borrow::Reply reply;
  write_spec(ready->spec, reply->initJob());
  reply->setLoan(id);
  reply->setTimeLimitNanos(static_cast<std::uint64_t>(limits.time.count()));
  reply->setMemoryLimit(limits.memory.count);
  reply->setOutputLimit(limits.output.count);

  std::unique_lock lock(mutex_);
  const Assignment& assignment =
      assignments_[id] = {peer.session, ready, Deadline::after(kAssignmentTerm)};
  assigned_.Increment();
  worker.call().reply(std::move(reply));
  // A host whose build is stuck may go on renewing for ever, so there is an overall limit too.
  const Deadline latest = Deadline::after(3 * limits.time + 1min);
  while (!assignment.outcome && !stop.stop_requested() && !assignment.expiry.expired() &&
         !latest.expired()) {
    outcome_arrived_.wait_for(lock, stop, assignment.expiry.remaining(),
                              [&] { return assignment.outcome.has_value(); });
  }
  auto outcome = std::move(assignments_.extract(id).mapped().outcome)
                     .value_or(fail(Code::kUnavailable, "{} has fallen silent", peer.grant->name));
  if (!outcome && outcome.error().code == Code::kUnavailable) {
    unresponsive_.push_back(peer.session);
  }
  return outcome;
}

JoinedHosts::Assignment* JoinedHosts::find(std::uint64_t id, const rpc::Peer& peer) {
  const auto assignment = assignments_.find(id);
  return assignment != assignments_.end() && assignment->second.host == peer.session
             ? &assignment->second
             : nullptr;
}

Result<Fetch::Reply> JoinedHosts::fetch(const Fetch& call) {
  std::unique_lock lock(mutex_);
  const Assignment* assignment = find(call.request().getLoan(), call.peer());
  if (assignment == nullptr) {
    return fail(Code::kNotFound, "the build is no longer wanted");
  }
  const std::shared_ptr<const ReadyBuild> ready = assignment->ready;
  lock.unlock();

  STOKER_ASSIGN(const auto digests, read_digests(call.request().getDigests()));
  STOKER_ASSIGN(const auto contents, read_inputs(*ready, digests));
  Fetch::Reply reply;
  write_contents(contents, reply->initContents(static_cast<unsigned>(contents.size())));
  return reply;
}

void JoinedHosts::renew(const Renew& call) {
  std::vector<std::uint64_t> ended;
  const std::scoped_lock lock(mutex_);
  for (const std::uint64_t id : call.request().getLoans()) {
    if (Assignment* assignment = find(id, call.peer())) {
      assignment->expiry = Deadline::after(kAssignmentTerm);
    } else {
      ended.push_back(id);
    }
  }
  Renew::Reply reply;
  reply->setEnded(kj::arrayPtr(std::as_const(ended).data(), ended.size()));
  call.reply(std::move(reply));
}

void JoinedHosts::deliver(const Deliver& call) {
  const std::scoped_lock lock(mutex_);
  if (Assignment* assignment = find(call.request().getLoan(), call.peer())) {
    assignment->outcome = outcome_of(call);
    outcome_arrived_.notify_all();
  }
  call.reply();
}

void JoinedHosts::forget(const rpc::Peer& peer) {
  if (hosts_.erase(peer.session) == 0) {
    return;
  }
  log::info("{} has left", peer.grant->name);
  joined_.Set(static_cast<double>(hosts_.size()));
  const std::scoped_lock lock(mutex_);
  for (auto& [id, assignment] : assignments_) {
    if (assignment.host == peer.session && !assignment.outcome) {
      assignment.outcome = fail(Code::kUnavailable, "{} left before it finished", peer.grant->name);
    }
  }
  outcome_arrived_.notify_all();
}

}  // namespace stoker::compile
