#include "compile_worker/pool.h"

#include <algorithm>

#include "services/contracts/cache/cache_key.h"
#include "services/contracts/compile/build_messages.h"
#include "services/stack/pool_files.h"

namespace stoker::compile {
namespace {

using Submission = rpc::Call<schema::CompileSubmit>;

constexpr Bytes kInputCapacity = gibibytes(1);

Error cancelled() { return fail(Code::kCancelled, "the build was cancelled"); }
Error timed_out() { return fail(Code::kTimeout, "the build did not finish in time"); }

/// A compile error is sent as a reply. Any other error fails the call, which tells the client to
/// build for itself.
void reply_to(const Submission& call, const Result<PoolResult>& answer) {
  Submission::Reply reply;
  if (answer) {
    reply->setProduct(rpc::data(answer->packed_product));
    reply->setReused(answer->reused);
    reply->setQueueWaitNanos(static_cast<std::uint64_t>(answer->queue_wait.count()));
    reply->setQueueDepth(answer->queue_depth);
  } else if (answer.error().code == Code::kCompileError) {
    reply->setFailure(rpc::data(answer.error().message));
  } else {
    call.fail(answer.error());
    return;
  }
  call.reply(std::move(reply));
}

PoolRequest request_of(const Submission& call, const BuildSpec& spec) {
  const auto message = call.request();
  return {.owner = {call.peer().uid, std::string(rpc::view(message.getShare()))},
          .priority = std::min(BuildPriority{message.getPriority()}, BuildPriority::kHigh),
          .session = call.peer().session,
          .ticket = message.getTicket(),
          .space = spec.headers_only ? "" : std::string(rpc::view(message.getSpace())),
          .limits = std::nullopt,
          .deadline = call.deadline(),
          .id = call.id(),
          .answer = std::bind_front(reply_to, call)};
}

}  // namespace

Pool::Pool(const host::Context& context, const Sandbox& sandbox, TemporaryDirectory scratch)
    : loop_(context.loop),
      metrics_(context.metrics),
      scratch_(std::move(scratch)),
      workspace_context_{context.launcher, sandbox, scratch_.path()},
      inputs_(scratch_.path(), kInputCapacity),
      toolchains_(workspace_context_, Memo(memo_directory(context.home)), metrics_),
      worker_(toolchains_, context.stack, context.clock, metrics_),
      joined_hosts_(metrics_),
      scheduler_(loop_, worker_, context.clock, metrics_),
      preparer_(toolchains_, inputs_, context.clock) {
  serve(context.server);
  joined_hosts_.serve(context.server, scheduler_, preparer_);
  scheduler_.observe([this] {
    joined_hosts_.assign_builds(scheduler_);
    if (joined_pool_) {
      joined_pool_->ask_for_work();
    }
  });
  loop_.every(1s, [this] { tick(); });
}

void Pool::serve(rpc::Server& server) {
  server.handle<schema::CompileSubmit>([this](const Submission& call) {
    preparer_.submit(
        [this, call] {
          if (const Status prepared = prepare(call); !prepared) {
            call.fail(prepared.error());
          }
        },
        [call](const Error& why) { call.fail(why); });
  });
  server.handle<schema::CompileUpload>([this](const rpc::Call<schema::CompileUpload>& call) {
    preparer_.submit(
        [this, call] { call.finish(preparer_.add_inputs(call.request().getContents())); },
        [call](const Error& why) { call.fail(why); });
  });
  server.handle<schema::CompileCancel>([this](const rpc::Call<schema::CompileCancel>& call) {
    // This goes through the preparer's queue so that it cannot overtake the request that it
    // cancels.
    preparer_.submit([this, call] { loop_.post([this, call] { cancel(call); }); });
  });
  server.on_session_end([this](const rpc::Peer& peer) {
    scheduler_.withdraw([&](const PoolRequest& request) { return request.session == peer.session; },
                        cancelled());
  });
}

Status Pool::prepare(const Submission& call) {
  STOKER_TRY(cache::check_namespace(rpc::view(call.request().getSpace())));
  STOKER_ASSIGN(const BuildSpec spec, read_spec(call.request().getJob()));
  std::vector<Digest> missing;
  STOKER_ASSIGN(const auto ready, preparer_.prepare(spec, missing));
  if (!ready) {
    Submission::Reply reply;
    write_digests(missing, reply->initMissing(static_cast<unsigned>(missing.size())));
    call.reply(std::move(reply));
    return {};
  }
  loop_.post([this, call, ready] { enqueue(call, ready); });
  return {};
}

void Pool::enqueue(const Submission& call, std::shared_ptr<const ReadyBuild> ready) {
  if (call.abandoned()) {
    call.fail(timed_out());
    return;
  }
  // The scheduler answers the call through `reply_to` when the build ends.
  PoolRequest request = request_of(call, ready->spec);
  scheduler_.submit(std::move(request), std::move(ready));
}

void Pool::cancel(const rpc::Call<schema::CompileCancel>& call) {
  scheduler_.withdraw(
      [&](const PoolRequest& request) {
        return request.session == call.peer().session &&
               request.ticket == call.request().getTicket();
      },
      cancelled());
  call.reply();
}

void Pool::tick() {
  scheduler_.withdraw([](const PoolRequest& request) { return request.deadline.expired(); },
                      timed_out());
  preparer_.fail_waiting_if_stuck();
  preparer_.submit([this, idle = warm_time_] { toolchains_.stop_idle_workers(idle); });
  if (joined_pool_) {
    joined_pool_->renew();
  }
}

void Pool::join(rpc::ChannelOptions pool) {
  joined_pool_ = std::make_unique<JoinedPool>(std::move(pool), loop_, scheduler_, preparer_);
}

void Pool::resize(const PoolCapacity& capacity, Duration warm_time) {
  warm_time_ = warm_time;
  scheduler_.resize(capacity);
}

Status Pool::health() const {
  STOKER_TRY(preparer_.health());
  return joined_pool_ ? joined_pool_->health() : Status();
}

}  // namespace stoker::compile
