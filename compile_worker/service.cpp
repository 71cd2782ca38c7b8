#include "compile_worker/service.h"

#include <algorithm>

#include "common/resources.h"
#include "compile_worker/pool.h"
#include "services/host/log.h"
#include "services/stack/circuit_breaker.h"
#include "services/stack/connect.h"
#include "services/stack/pool_files.h"

namespace stoker::compile {
namespace {

/// Roughly the memory that a compiler needs for a source that includes PyTorch's headers.
constexpr Bytes kMemoryPerWorker = gibibytes(1);

class CompileService final : public host::Service {
 public:
  void declare(host::Settings& settings) override {
    settings.add(
        "workers", workers_, 0, 4096,
        "The most compilers that run at once; 0 fits them to the cgroup's CPUs and memory");
    settings.add("queue_limit", queue_limit_, 1, 100'000,
                 "The most builds that wait; past it, clients build for themselves");
    settings.add("job_time_limit", limits_.time, 1s, 168h, "How long one compiler may run");
    settings.add("job_memory_limit", limits_.memory,
                 "The address space of each of a build's processes; 0 is the cgroup's memory");
    settings.add("job_output_limit", limits_.output, kibibytes(4),
                 "The largest file that a build may write");
    settings.add("warm_time", warm_time_, "How long a Triton worker stays with nothing to do");
    settings.add_checked("join", join_, check_remote_address,
                         "KEY@HOST:PORT of a pool on another host whose builds to take too");
    settings.add("allow_unconfined", allow_unconfined_,
                 "Start even if compilers cannot be sandboxed, as a private stack always does");
    settings.mark_start_only({"join", "allow_unconfined"});
  }

  Status start(const host::Context& context) override {
    STOKER_ASSIGN(const Sandbox sandbox, choose_sandbox(context));
    context.metrics.gauge("stoker_compile_sandboxed", "1 if compilers run under bubblewrap.")
        .Set(sandbox.is_confined() ? 1 : 0);
    const Path parent = context.home.data_directory(Daemon::kCompile) / "scratch";
    // Remove what a killed pool left behind. NFS may refuse while a file is busy, which is
    // harmless, since this pool works in a new directory of its own.
    std::ignore = context.files.remove(parent);
    STOKER_TRY(context.files.make_directories(parent));
    STOKER_ASSIGN(auto scratch, TemporaryDirectory::create(parent));
    pool_ = std::make_unique<Pool>(context, sandbox, std::move(scratch));
    if (!join_.empty()) {
      auto options = channel_options(context.stack, Daemon::kCompile, join_);
      if (!options) {
        return within("compile.join", options.error());
      }
      pool_->join(*std::move(options));
    }
    reload();
    CircuitBreaker::clear(context.home.endpoint(Daemon::kCompile), context.files);
    return {};
  }

  void reload() override {
    PoolCapacity capacity{static_cast<std::size_t>(workers_),
                          static_cast<std::size_t>(queue_limit_), limits_};
    if (workers_ == 0) {
      capacity.workers =
          std::clamp<std::size_t>(usable_memory().count / kMemoryPerWorker.count, 1, usable_cpus());
    }
    if (limits_.memory.count == 0) {
      capacity.limits.memory = usable_memory();
    }
    pool_->resize(capacity, warm_time_);
  }

  void drain(const std::function<void()>& done) override { pool_->close(done); }
  bool busy() const override { return pool_->busy(); }
  bool holds_work() const override { return pool_->has_builds(); }
  Status health() const override { return pool_->health(); }

 private:
  Result<Sandbox> choose_sandbox(const host::Context& context) const {
    const Path warning = sandbox_warning_file(context.home);
    std::ignore = context.files.remove(warning);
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
    const std::string line =
        fmt::format("stoker: compilers run unconfined: {}\n", sandbox.error().message);
    std::ignore = context.files.replace(warning, bytes_of(line), Durability::kUnsynced);
    return Sandbox::unconfined();
  }

  std::int64_t workers_ = 0;
  std::int64_t queue_limit_ = 1024;
  BuildLimits limits_;
  Duration warm_time_ = 5min;
  std::string join_;
  bool allow_unconfined_ = false;
  std::unique_ptr<Pool> pool_;
};

}  // namespace

std::unique_ptr<host::Service> make_service() { return std::make_unique<CompileService>(); }

}  // namespace stoker::compile
