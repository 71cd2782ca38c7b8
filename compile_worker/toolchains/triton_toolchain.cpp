#include "compile_worker/toolchains/triton_toolchain.h"

#include <unistd.h>

#include <future>

#include "common/catching.h"
#include "common/fd.h"
#include "services/contracts/compile/string_list.h"
#include "services/contracts/compile/triton_installation.h"

namespace stoker::compile {
namespace {

using namespace std::string_view_literals;

/// A worker prints this after the messages of a build that succeeded. If the build fails, the
/// worker instead exits with the build's status.
constexpr std::string_view kDone = "\0done\n"sv;

}  // namespace

/// One worker process. To start a build, this writes the inputs to a new folder in the worker's
/// workspace, and sends the folder's name as a line on the worker's standard input.
class TritonToolchain::WarmWorker {
 public:
  WarmWorker(Workspace workspace, const BuildLimits& limits, host::Gauge& count)
      : workspace_(std::move(workspace)), limits_(limits), count_(count) {
    count_.Increment();
  }
  ~WarmWorker() {
    process_.reset();
    count_.Decrement();
  }

  Status start(Launcher& launcher, const TritonPaths& paths) {
    STOKER_ASSIGN(Command command, workspace_.prepare(paths.command(), limits_));
    STOKER_ASSIGN(Pipe input, make_pipe());
    STOKER_ASSIGN(Pipe output, make_pipe());
    command.descriptors = {{STDIN_FILENO, input.read.get()},
                           {STDOUT_FILENO, output.write.get()},
                           {STDERR_FILENO, output.write.get()}};
    command.own_session = true;
    command.die_with_parent = true;
    STOKER_ASSIGN(process_, launcher.start(command));
    input_ = std::move(input.write);
    output_ = std::move(output.read);
    return {};
  }

  Result<Product> build(const ReadyBuild& ready, const std::stop_token& stop) {
    STOKER_ASSIGN(const auto folder, TemporaryDirectory::create(workspace_.directory().path()));
    STOKER_TRY(folder.write("source", ready.spec.source_text));
    STOKER_TRY(folder.write("flags", join(ready.spec.flags, "\n")));
    std::error_code error;
    std::filesystem::copy(ready.libraries->directory.path(), folder.path() / "libraries", error);
    if (error) {
      return system_error(error.value(), "cannot copy a build's libraries");
    }
    const Path name = folder.path().filename();
    Product product;
    STOKER_ASSIGN(product.log, interpret_run(run(name, stop), limits_));
    STOKER_ASSIGN(product.bytes, workspace_.read(name / "output"));
    last_used_ = SystemClock().now();
    return product;
  }

  bool suits(const BuildLimits& limits) const {
    return limits == limits_ && !wait_readable(process_->exit_descriptor(), Deadline::after(0s));
  }
  Duration idle_time() const { return SystemClock().now() - last_used_; }

 private:
  Result<CompilerRun> run(const std::string& folder, const std::stop_token& stop) {
    const WaitLimit wait_limit{Deadline::after(limits_.time), stop};
    // If the worker has died, reading its log below reports that.
    std::ignore = write_all(input_.get(), bytes_of(folder + '\n'));
    CompilerRun run;
    STOKER_ASSIGN(run.log, read_log(*process_, output_.get(), wait_limit, limits_.log(), kDone));
    if (run.log.ends_with(kDone)) {
      run.log.resize(run.log.size() - kDone.size());
    } else {
      STOKER_ASSIGN(run.status, process_->wait(wait_limit.deadline));
    }
    return run;
  }

  Workspace workspace_;
  BuildLimits limits_;
  host::Gauge& count_;
  std::unique_ptr<Process> process_;
  Fd input_;
  Fd output_;
  Instant last_used_;
};

TritonToolchain::TritonToolchain(const WorkspaceContext& workspace_context,
                                 Installation installation, TemporaryDirectory root,
                                 host::Gauge& warm_workers)
    : Toolchain(workspace_context, std::move(installation), std::move(root)),
      warm_workers_(warm_workers) {}

TritonToolchain::~TritonToolchain() = default;

Result<std::unique_ptr<TritonToolchain::WarmWorker>> TritonToolchain::take_worker(
    const BuildLimits& limits) {
  {
    const std::scoped_lock lock(mutex_);
    idle_.remove_if([&](const auto& worker) { return !worker->suits(limits); });
    if (!idle_.empty()) {
      auto worker = std::move(idle_.front());
      idle_.pop_front();
      return worker;
    }
  }
  STOKER_ASSIGN(const TritonPaths paths, TritonPaths::of(installation().name));
  STOKER_ASSIGN(Workspace workspace, open_workspace());
  auto worker = std::make_unique<WarmWorker>(std::move(workspace), limits, warm_workers_);
  const auto started = std::make_shared<std::promise<Status>>();
  auto outcome = started->get_future();
  starter_.submit([&, started] {
    started->set_value(
        catching([&] { return worker->start(workspace_context().launcher, paths); }));
  });
  STOKER_TRY(outcome.get());
  return worker;
}

Result<Product> TritonToolchain::build(const ReadyBuild& ready, const BuildLimits& limits,
                                       const std::stop_token& stop) {
  STOKER_ASSIGN(auto worker, take_worker(limits));
  auto product = worker->build(ready, stop);
  if (product) {
    const std::scoped_lock lock(mutex_);
    idle_.push_front(std::move(worker));
  } else if (rejects_source(product.error())) {
    // Have the client build it again. Autotuners catch Triton's own exception types, and only
    // Triton in the client's process can raise those.
    return Error{Code::kUnsupported, product.error().message};
  }
  return product;
}

void TritonToolchain::stop_idle_workers(Duration idle) {
  const std::scoped_lock lock(mutex_);
  idle_.remove_if([&](const auto& worker) { return worker->idle_time() >= idle; });
}

}  // namespace stoker::compile
