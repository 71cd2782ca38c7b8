#include "services/client/compile/pool_client.h"

#include <unistd.h>

#include "common/random.h"
#include "services/contracts/cache/cache_key.h"
#include "services/contracts/compile/build_messages.h"
#include "services/schema/rpc.capnp.h"
#include "services/stack/connect.h"

namespace stoker::compile {
namespace {

using schema::CompileSubmit;

/// A build may take any time, but the pool counts as hung if it answers no ping for this long.
constexpr Duration kSilenceAllowed = 3s;
constexpr CircuitBreaker::Pauses kPoolPauses{.first = 5s, .longest = 5s};
constexpr Bytes kUploadBatch = mebibytes(8);
/// A build takes up to three submissions: the pool asks for the manifests, then for their files,
/// and then builds. Two more are allowed in case it evicts an input in between.
constexpr int kMostRounds = 5;

template <class Future>
Status wait_for(const Future& future, const WaitLimit& wait_limit) {
  while (future.wait_for(kWaitPollPeriod) == std::future_status::timeout) {
    STOKER_TRY(wait_limit.check());
  }
  return {};
}

/// The pool lets clients take turns. Each `stoker-c++` is a new process, so a whole `stoker run`,
/// or else a process group, counts as one client.
std::string client_name() {
  return environment_variable("STOKER_RUN_LOG").value_or(std::to_string(::getpgrp()));
}

}  // namespace

Result<std::unique_ptr<PoolClient>> PoolClient::open(const Stack& stack) {
  STOKER_ASSIGN(const Home home, Home::find(stack.home));
  STOKER_ASSIGN(rpc::ChannelOptions options, channel_options(stack, Daemon::kCompile));
  options.silence_limit = kSilenceAllowed;
  STOKER_ASSIGN(std::string space, cache::namespace_from_environment("default"));
  return std::make_unique<PoolClient>(std::make_unique<rpc::Channel>(std::move(options)),
                                      home.endpoint(Daemon::kCompile), std::move(space));
}

PoolClient::PoolClient(std::unique_ptr<rpc::Channel> channel, const rpc::Endpoint& endpoint,
                       std::string space)
    : channel_(std::move(channel)), breaker_(endpoint, kPoolPauses), space_(std::move(space)) {}

PoolClient::~PoolClient() = default;

Result<PoolResult> PoolClient::build(const BuildPlan& plan, BuildPriority priority,
                                     const WaitLimit& wait_limit) {
  if (!breaker_.admit([this] { return probe(); })) {
    return fail(Code::kUnavailable, "stoker-compile has stopped answering");
  }
  for (bool retried = false;; retried = true) {
    if (const auto session = channel_->connect(Deadline::after(kSilenceAllowed)); !session) {
      if (session.error().code == Code::kTimeout) {
        breaker_.trip();
      }
      return session.error();
    }
    auto result = submit(plan, priority, wait_limit);
    if (result || wait_limit.deadline.expired()) {
      return result;
    }
    if (result.error().code == Code::kTimeout) {
      breaker_.trip();
    }
    if (result.error().code != Code::kUnavailable || retried) {
      return result;
    }
  }
}

Result<PoolResult> PoolClient::submit(const BuildPlan& plan, BuildPriority priority,
                                      const WaitLimit& wait_limit) {
  rpc::Request<CompileSubmit> request;
  write_spec(plan.spec, request->initJob());
  request->setPriority(static_cast<std::uint8_t>(priority));
  request->setShare(client_name());
  request->setTicket(random_u64());
  request->setSpace(space_);
  for (int round = 0; round < kMostRounds; ++round) {
    auto pending = channel_->send<CompileSubmit>(request, wait_limit.deadline);
    if (const Status waited = wait_for(pending, wait_limit); !waited) {
      rpc::Request<schema::CompileCancel> cancel;
      cancel->setTicket(request->getTicket());
      channel_->send<schema::CompileCancel>(cancel, Deadline::after(kSilenceAllowed),
                                            [](const auto&) {});
      return waited.error();
    }
    STOKER_ASSIGN(const auto reply, pending.get());
    if (reply->isFailure()) {
      return Error{Code::kCompileError, plan.with_requester_paths(rpc::view(reply->getFailure()))};
    }
    if (reply->isProduct()) {
      return PoolResult{std::string(rpc::view(reply->getProduct())), reply->getReused(),
                        Duration(reply->getQueueWaitNanos()), reply->getQueueDepth()};
    }
    if (!reply->isMissing()) {
      break;
    }
    STOKER_ASSIGN(const auto missing, read_digests(reply->getMissing()));
    STOKER_TRY(upload(plan, missing, wait_limit));
  }
  return fail(Code::kUnsupported, "the build's inputs changed while they were being uploaded");
}

Status PoolClient::upload(const BuildPlan& plan, const std::vector<Digest>& digests,
                          const WaitLimit& wait_limit) {
  std::vector<std::string> batch;
  Bytes size;
  const auto flush = [&]() -> Status {
    rpc::Request<schema::CompileUpload> request;
    write_contents(batch, request->initContents(static_cast<unsigned>(batch.size())));
    batch.clear();
    size = {};
    auto pending = channel_->send<schema::CompileUpload>(request, wait_limit.deadline);
    STOKER_TRY(wait_for(pending, wait_limit));
    STOKER_TRY(pending.get());
    return {};
  };
  STOKER_TRY(plan.read_inputs(digests, [&](std::string contents) {
    size += Bytes{contents.size()};
    batch.push_back(std::move(contents));
    return size < kUploadBatch ? Status() : flush();
  }));
  return flush();
}

bool PoolClient::probe() {
  rpc::Request<schema::Ping> ping;
  return channel_->call<schema::Ping>(ping, Deadline::after(CircuitBreaker::kProbeTimeout)).ok();
}

}  // namespace stoker::compile
