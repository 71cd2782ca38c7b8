#include "compile_worker/service.h"

#include <unistd.h>

#include <algorithm>

#include "common/resources.h"
#include "common/thread_pool.h"
#include "compile_worker/scheduler.h"
#include "services/client/compile/job_message.h"
#include "services/client/compile/pool_client.h"
#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr Bytes kInputCapacity = gibibytes(1);
/// What a compile of PyTorch's headers takes, roughly.
constexpr Bytes kMemoryPerWorker = gibibytes(1);

/// The parts of a running pool, in the order that they depend on each other.
class Pool {
 public:
  Pool(const host::Context& context, const Sandbox& sandbox, TemporaryDirectory scratch,
       cache::Client cache)
      : loop_(context.loop),
        scratch_(std::move(scratch)),
        workshop_{context.launcher, sandbox, scratch_.path()},
        inputs_(scratch_.path(), kInputCapacity),
        toolchains_(workshop_, Memo(context.home.data_directory(Daemon::kCompile) / "memo"),
                    context.metrics),
        worker_(toolchains_, std::move(cache), context.clock, context.metrics),
        scheduler_(context.loop, worker_, context.clock, context.metrics) {}

  Scheduler& scheduler() { return scheduler_; }

  void serve(rpc::Server& server) {
    server.handle<schema::CompileSubmit>([this](const Submission& call) {
      intake_.submit([this, call] {
        if (const Status admitted = admit(call); !admitted) {
          call.fail(admitted.error());
        }
      });
    });
    server.handle<schema::CompileUpload>([this](const rpc::Call<schema::CompileUpload>& call) {
      intake_.submit([this, call] { call.finish(store(call.request().getContents())); });
    });
    server.handle<schema::CompileCancel>([this](const rpc::Call<schema::CompileCancel>& call) {
      // By way of the intake, so that it cannot overtake the request that it cancels.
      intake_.submit([this, call] { loop_.post([this, call] { cancel(call); }); });
    });
    server.on_session_end([this](const rpc::Peer& peer) {
      scheduler_.withdraw([&](auto& call) { return call.peer().session == peer.session; },
                          cancelled());
    });
    loop_.every(1s, [this] {
      scheduler_.withdraw([](auto& call) { return call.abandoned(); },
                          fail(Code::kTimeout, "the build did not finish in time"));
    });
  }

 private:
  static Error cancelled() { return fail(Code::kCancelled, "the build was cancelled"); }

  Status admit(const Submission& call) {
    auto ready = std::make_shared<ReadyJob>();
    STOKER_ASSIGN(ready->job, read_job(call.request().getJob()));
    const Job& job = ready->job;
    STOKER_ASSIGN(ready->toolchain,
                  toolchains_.find(job.toolchain, call.peer().uid == ::geteuid()));
    std::vector<Digest> missing;
    STOKER_ASSIGN(ready->headers, inputs_.tree(job.headers, missing));
    STOKER_ASSIGN(ready->libraries, inputs_.tree(job.libraries, missing));
    if (missing.empty()) {
      ready->key = key_of(job, ready->headers->manifest, ready->libraries->manifest);
      loop_.post([this, call, ready] { scheduler_.submit(call, ready); });
      return {};
    }
    Submission::Reply reply;
    auto list = reply->initMissing(static_cast<unsigned>(missing.size()));
    for (unsigned i = 0; i < list.size(); ++i) {
      list.set(i, rpc::data(missing[i].bytes));
    }
    call.reply(std::move(reply));
    return {};
  }

  Status store(capnp::List<capnp::Data>::Reader files) {
    for (const auto contents : files) {
      STOKER_TRY(inputs_.add(rpc::view(contents)));
    }
    return {};
  }

  void cancel(const rpc::Call<schema::CompileCancel>& request) {
    scheduler_.withdraw(
        [&](const Submission& call) {
          return call.peer().session == request.peer().session &&
                 call.request().getTicket() == request.request().getTicket();
        },
        cancelled());
    request.reply();
  }

  EventLoop& loop_;
  TemporaryDirectory scratch_;
  Workshop workshop_;
  InputStore inputs_;
  Toolchains toolchains_;
  Worker worker_;
  Scheduler scheduler_;
  /// Does the disk work that comes before the queue. Its thread alone uses `inputs_`.
  ThreadPool intake_{1};
};

class CompileService final : public host::Service {
 public:
  void declare(host::Settings& settings) override {
    settings.add(
        "workers", workers_, 0, 4096,
        "The most compilers that run at once; 0 fits them to the cgroup's CPUs and memory.");
    settings.add("queue_limit", queue_limit_, 1, 100'000,
                 "The most jobs that wait; past it, clients build for themselves.");
    settings.add("job_time_limit", limits_.time, "How long one compiler may run.");
    settings.add("job_memory_limit", limits_.memory,
                 "The address space of each of a job's processes; 0 is the cgroup's memory.");
    settings.add("job_output_limit", limits_.output, "The largest file that a job may write.");
    settings.add("allow_unconfined", allow_unconfined_,
                 "Start even if compilers cannot be sandboxed, as a private stack always does.");
  }

  Status start(const host::Context& context) override {
    STOKER_ASSIGN(const Sandbox sandbox, choose_sandbox(context));
    context.metrics.gauge("stoker_compile_sandboxed", "1 if compilers run under bubblewrap.")
        .Set(sandbox.is_confined() ? 1 : 0);
    const Path parent = context.home.data_directory(Daemon::kCompile) / "scratch";
    STOKER_TRY(context.files.remove(parent));  // What a killed pool left.
    STOKER_TRY(context.files.make_directories(parent));
    STOKER_ASSIGN(auto scratch, TemporaryDirectory::create(parent));
    STOKER_ASSIGN(auto cache, cache::Client::open(context.stack));
    pool_ = std::make_unique<Pool>(context, sandbox, std::move(scratch), std::move(cache));
    pool_->serve(context.server);
    reload();
    return context.files.remove(context.home.run_directory() / kTroubleFile);
  }

  void reload() override {
    Capacity capacity{static_cast<std::size_t>(workers_), static_cast<std::size_t>(queue_limit_),
                      limits_};
    if (workers_ == 0) {
      capacity.workers =
          std::clamp<std::size_t>(usable_memory().count / kMemoryPerWorker.count, 1, usable_cpus());
    }
    if (limits_.memory.count == 0) {
      capacity.limits.memory = usable_memory();
    }
    pool_->scheduler().resize(capacity);
  }

  void drain(const std::function<void()>& done) override { pool_->scheduler().close(done); }
  bool busy() const override { return pool_->scheduler().busy(); }

 private:
  Result<Sandbox> choose_sandbox(const host::Context& context) const {
    auto sandbox = Sandbox::confined(context.launcher);
    if (sandbox) {
      return sandbox;
    }
    if (!context.is_private && !allow_unconfined_) {
      return fail(Code::kUnsupported,
                  "compilers cannot be sandboxed ({}); install bubblewrap and allow user "
                  "namespaces, or set compile.allow_unconfined",
                  sandbox.error().message);
    }
    log::warning("compilers will run unconfined: {}", sandbox.error().message);
    return Sandbox::unconfined();
  }

  std::int64_t workers_ = 0;
  std::int64_t queue_limit_ = 1024;
  Limits limits_;
  bool allow_unconfined_ = false;
  std::unique_ptr<Pool> pool_;
};

}  // namespace

std::unique_ptr<host::Service> make_service() { return std::make_unique<CompileService>(); }

}  // namespace stoker::compile
