#include "compile_worker/pool.h"

#include <algorithm>

#include "services/contracts/cache/cache_key.h"
#include "services/contracts/compile/build_messages.h"

namespace stoker::compile {
namespace {

using Submission = rpc::Call<schema::CompileSubmit>;

constexpr Bytes kInputCapacity = gibibytes(1);

Error cancelled() { return fail(Code::kCancelled, "the build was cancelled"); }

void reply_to(const Submission& call, const Result<Answer>& answer) {
  Submission::Reply reply;
  if (answer) {
    reply->setProduct(rpc::data(answer->finished.packed_product));
    reply->setReused(answer->finished.reused);
    reply->setQueueWaitNanos(static_cast<std::uint64_t>(answer->queue_wait.count()));
    reply->setQueueDepth(static_cast<std::uint32_t>(answer->queue_depth));
  } else if (answer.error().code == Code::kCompileError) {
    reply->setFailure(rpc::data(answer.error().message));
  } else {
    call.fail(answer.error());
    return;
  }
  call.reply(std::move(reply));
}

Request request_of(const Submission& call, const Job& job) {
  const auto message = call.request();
  return {.owner = {call.peer().uid, std::string(rpc::view(message.getShare()))},
          .priority = std::min(BuildPriority{message.getPriority()}, BuildPriority::kHigh),
          .session = call.peer().session,
          .ticket = message.getTicket(),
          .space = job.headers_only ? "" : std::string(rpc::view(message.getSpace())),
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
      workshop_{context.launcher, sandbox, scratch_.path()},
      inputs_(scratch_.path(), kInputCapacity),
      toolchains_(workshop_, Memo(context.home.data_directory(Daemon::kCompile) / "memo"),
                  metrics_),
      worker_(toolchains_, context.stack, context.clock, metrics_),
      lender_(metrics_),
      scheduler_(loop_, worker_, context.clock, metrics_),
      intake_(toolchains_, inputs_, context.clock) {
  serve(context.server);
  lender_.serve(context.server, scheduler_, intake_);
  scheduler_.observe([this] {
    lender_.match(scheduler_);
    if (borrower_) {
      borrower_->ask();
    }
  });
  loop_.every(1s, [this] { tick(); });
}

void Pool::join(rpc::ChannelOptions lender) {
  borrower_ = std::make_unique<Borrower>(std::move(lender), loop_, scheduler_, intake_);
}

void Pool::resize(const Capacity& capacity, Duration warm_time) {
  warm_time_ = warm_time;
  scheduler_.resize(capacity);
}

Status Pool::health() const {
  STOKER_TRY(intake_.health());
  return borrower_ ? borrower_->health() : Status();
}

void Pool::serve(rpc::Server& server) {
  server.handle<schema::CompileSubmit>([this](const Submission& call) {
    intake_.submit(
        [this, call] {
          if (const Status admitted = admit(call); !admitted) {
            call.fail(admitted.error());
          }
        },
        [call](const Error& why) { call.fail(why); });
  });
  server.handle<schema::CompileUpload>([this](const rpc::Call<schema::CompileUpload>& call) {
    intake_.submit([this, call] { call.finish(intake_.add(call.request().getContents())); },
                   [call](const Error& why) { call.fail(why); });
  });
  server.handle<schema::CompileCancel>([this](const rpc::Call<schema::CompileCancel>& call) {
    // By way of the intake, so that it cannot overtake the request that it cancels.
    intake_.submit([this, call] { loop_.post([this, call] { cancel(call); }); });
  });
  server.on_session_end([this](const rpc::Peer& peer) {
    scheduler_.withdraw([&](const Request& request) { return request.session == peer.session; },
                        cancelled());
  });
}

void Pool::tick() {
  scheduler_.withdraw([](const Request& request) { return request.deadline.expired(); },
                      fail(Code::kTimeout, "the build did not finish in time"));
  intake_.watch();
  intake_.submit([this, idle = warm_time_] { toolchains_.cool(idle); });
  if (borrower_) {
    borrower_->renew();
  }
}

Status Pool::admit(const Submission& call) {
  STOKER_TRY(cache::check_namespace(rpc::view(call.request().getSpace())));
  STOKER_ASSIGN(const Job job, read_job(call.request().getJob()));
  std::vector<Digest> missing;
  STOKER_ASSIGN(const auto ready, intake_.admit(job, missing));
  if (!ready) {
    Submission::Reply reply;
    write_digests(missing, reply->initMissing(static_cast<unsigned>(missing.size())));
    call.reply(std::move(reply));
    return {};
  }
  loop_.post([this, call, ready] {
    if (call.abandoned()) {
      call.fail(fail(Code::kTimeout, "the build did not finish in time"));
    } else {
      scheduler_.submit(request_of(call, ready->job), ready);
    }
  });
  return {};
}

void Pool::cancel(const rpc::Call<schema::CompileCancel>& call) {
  scheduler_.withdraw(
      [&](const Request& request) {
        return request.session == call.peer().session &&
               request.ticket == call.request().getTicket();
      },
      cancelled());
  call.reply();
}

}  // namespace stoker::compile
