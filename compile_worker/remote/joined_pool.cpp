#include "compile_worker/remote/joined_pool.h"

#include <algorithm>

#include "common/catching.h"
#include "services/contracts/compile/build_messages.h"
#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr Duration kSilenceAllowed = 5s;
constexpr Duration kRetryPeriod = 1s;
constexpr Duration kSearchLasts = 5min;
/// Each fetch brings about 8 MiB, so this many would fill the whole input store.
constexpr int kMostFetches = 128;

}  // namespace

JoinedPool::JoinedPool(rpc::ChannelOptions pool, EventLoop& loop, Scheduler& scheduler,
                       BuildPreparer& preparer)
    : loop_(loop),
      scheduler_(scheduler),
      preparer_(preparer),
      address_(pool.remote.value_or(rpc::Remote{}).address),
      channel_(with_silence_limit(std::move(pool), kSilenceAllowed)) {}

template <class Method, class Done>
void JoinedPool::send(rpc::Request<Method>& request, const Done& done) {
  channel_.send<Method>(request, Deadline::never(), [&loop = loop_, done](auto reply) {
    loop.post([done, reply = std::move(reply)] { done(reply); });
  });
}

void JoinedPool::ask_for_work() {
  if (asking_ || !scheduler_.has_free_worker()) {
    return;
  }
  std::erase_if(toolchains_, [](const auto& entry) { return entry.second.stale.expired(); });
  std::vector<Digest> have;
  std::vector<Digest> lack;
  for (const auto& [digest, search] : toolchains_) {
    (search.found ? have : lack).push_back(digest);
  }
  rpc::Request<schema::CompileBorrow> request;
  write_digests(have, request->initHave(static_cast<unsigned>(have.size())));
  write_digests(lack, request->initLack(static_cast<unsigned>(lack.size())));
  request->setPrompt(!joined_);
  asking_ = true;
  send<schema::CompileBorrow>(request, [this](const Result<WorkReply>& work) {
    const Status handled = work ? handle_work(*work) : work.error();
    set_health(handled);
    if (!handled) {
      loop_.after(kRetryPeriod, [this] { ask_again(); });
    } else if (!work->get().isLookFor() && !work->get().isJob()) {
      ask_again();
    }
  });
}

void JoinedPool::ask_again() {
  asking_ = false;
  ask_for_work();
}

void JoinedPool::set_health(const Status& status) {
  if (status && !joined_) {
    log::info("joined the pool at {}", address_);
  }
  joined_ = status.ok();
  const Status health = status ? status : within("cannot join " + address_, status.error());
  if (!health && (health_ || health_.error().message != health.error().message)) {
    log::warning("{}", health.error().message);
  }
  health_ = health;
}

Status JoinedPool::handle_work(const WorkReply& work) {
  if (work->isLookFor()) {
    STOKER_ASSIGN(const ToolchainName name, read_toolchain(work->getLookFor()));
    look_for(name);
  } else if (work->isJob()) {
    STOKER_ASSIGN(BuildSpec spec, read_spec(work->getJob()));
    start_build(work, std::move(spec));
  }
  return {};
}

void JoinedPool::look_for(const ToolchainName& name) {
  preparer_.submit([this, name] {
    const auto toolchain = catching([&] { return preparer_.toolchains().find(name); });
    if (!toolchain) {
      log::warning("taking no builds for the {} at {}: {}", name.kind, name.program,
                   toolchain.error().message);
    }
    loop_.post([this, digest = name.digest, found = toolchain.ok()] {
      toolchains_.insert_or_assign(digest, ToolchainSearch{found, Deadline::after(kSearchLasts)});
      ask_again();
    });
  });
}

void JoinedPool::start_build(const WorkReply& work, BuildSpec spec) {
  const std::uint64_t assignment = work->getLoan();
  const PoolRequest request{
      // No real user has this id, so the other pool takes its turns as a user of its own.
      .owner = {~uid_t{0}, address_},
      .session = std::nullopt,
      .ticket = assignment,
      .space = "",
      .limits = BuildLimits{Duration(work->getTimeLimitNanos()), Bytes{work->getMemoryLimit()},
                            Bytes{work->getOutputLimit()}},
      .answer = std::bind_front(&JoinedPool::deliver, this, assignment)};
  assignments_.insert(assignment);
  preparer_.submit([this, request, spec = std::move(spec)] {
    const auto ready = catching([&] { return fetch_inputs(request.ticket, spec); });
    loop_.post([this, request, digest = spec.toolchain.digest, ready] {
      if (!ready) {
        // The toolchain may have been removed, so search for it again before taking more.
        toolchains_.erase(digest);
        request.answer(ready.error());
      } else if (assignments_.contains(request.ticket)) {
        scheduler_.submit(request, *ready);
      }
      ask_again();
    });
  });
}

Result<std::shared_ptr<const ReadyBuild>> JoinedPool::fetch_inputs(std::uint64_t assignment,
                                                                   const BuildSpec& spec) {
  for (int round = 0; round < kMostFetches; ++round) {
    std::vector<Digest> missing;
    auto ready = preparer_.prepare(spec, missing);
    if (!ready || *ready) {
      return ready;
    }
    rpc::Request<schema::CompileFetch> request;
    request->setLoan(assignment);
    write_digests(missing, request->initDigests(static_cast<unsigned>(missing.size())));
    STOKER_ASSIGN(const auto reply,
                  channel_.call<schema::CompileFetch>(request, Deadline::never()));
    STOKER_TRY(preparer_.add_inputs(reply->getContents()));
  }
  return fail(Code::kUnsupported, "the build's inputs are more than this host can hold");
}

void JoinedPool::deliver(std::uint64_t assignment, const Result<PoolResult>& answer) {
  if (!assignments_.contains(assignment)) {
    return;
  }
  rpc::Request<schema::CompileDeliver> request;
  request->setLoan(assignment);
  if (answer) {
    request->setProduct(rpc::data(answer->packed_product));
  } else {
    request->setErrorCode(static_cast<std::uint16_t>(answer.error().code));
    request->setErrorMessage(rpc::data(answer.error().message));
  }
  send<schema::CompileDeliver>(request,
                               [this, assignment](const auto&) { assignments_.erase(assignment); });
}

void JoinedPool::renew() {
  // A host whose disk is stuck stops renewing, so that the other pool takes its builds back.
  if (assignments_.empty() || !preparer_.health()) {
    return;
  }
  const std::vector<std::uint64_t> held(assignments_.begin(), assignments_.end());
  rpc::Request<schema::CompileRenew> request;
  request->setLoans(kj::arrayPtr(held.data(), held.size()));
  send<schema::CompileRenew>(request, [this, held](const auto& reply) {
    if (reply) {
      for (const std::uint64_t assignment : reply->get().getEnded()) {
        drop(assignment);
      }
    } else {
      std::ranges::for_each(held, std::bind_front(&JoinedPool::drop, this));
    }
  });
}

void JoinedPool::drop(std::uint64_t assignment) {
  assignments_.erase(assignment);
  scheduler_.withdraw(
      [&](const PoolRequest& request) { return !request.session && request.ticket == assignment; },
      fail(Code::kCancelled, "the build is no longer wanted"));
}

}  // namespace stoker::compile
