#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>

#include "common/fd.h"
#include "common/process/child_process.h"
#include "common/process/process_watch.h"
#include "common/process/subprocess.h"

namespace stoker {
namespace {

class LocalProcess final : public Process {
 public:
  LocalProcess(pid_t pid, bool leads_group) : pid_(pid), leads_group_(leads_group) {}
  ~LocalProcess() override {
    signal(SIGKILL);
    reap();
  }

  Status watch() {
    STOKER_ASSIGN(exit_, watch_process(pid_));
    return {};
  }

  pid_t pid() const override { return pid_; }
  int exit_descriptor() const override { return exit_.get(); }

  void signal(int number) override {
    const std::scoped_lock lock(mutex_);
    if (!status_) {
      ::kill(leads_group_ ? -pid_ : pid_, number);
    }
  }

  Result<ExitStatus> wait(Deadline deadline) override {
    if (!wait_readable(exit_.get(), deadline)) {
      return fail(Code::kTimeout, "process {} did not finish in time", pid_);
    }
    return reap();
  }

 private:
  ExitStatus reap() {
    const std::scoped_lock lock(mutex_);
    if (!status_) {
      int raw = 0;
      if (TEMP_FAILURE_RETRY(::waitpid(pid_, &raw, 0)) < 0) {
        // Other code in this process has reaped the child, so its status is unknown. That must not
        // pass for success.
        raw = W_EXITCODE(255, 0);
      }
      status_ = WIFSIGNALED(raw) ? ExitStatus{0, WTERMSIG(raw)} : ExitStatus{WEXITSTATUS(raw), 0};
    }
    return *status_;
  }

  const pid_t pid_;
  const bool leads_group_;
  Fd exit_;
  std::mutex mutex_;
  std::optional<ExitStatus> status_;
};

/// Everything that the child needs, made beforehand since it may not allocate.
struct Launch {
  const Command* command = nullptr;
  const char* program = nullptr;
  std::vector<char*> arguments{};
  std::vector<char*> environment{};
  /// Sources are numbered above every target, so that no `dup2` overwrites one.
  std::map<int, Fd> descriptors{};
  /// Carries `errno` back if the program does not start.
  Fd report{};
  pid_t parent = 0;
};

bool prepare_child(const Launch& launch) {
  const Command& command = *launch.command;
  struct sigaction standard{};
  standard.sa_handler = SIG_DFL;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction before{};
    ::sigaction(number, &standard, &before);
    if (command.keep_ignored_signals && before.sa_handler == SIG_IGN) {
      ::sigaction(number, &before, nullptr);
    }
  }
  if ((command.own_session && ::setsid() < 0) ||
      (command.die_with_parent &&
       (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != launch.parent)) ||
      (!command.directory.empty() && ::chdir(command.directory.c_str()) != 0)) {
    return false;
  }
  const auto report = static_cast<unsigned>(launch.report.get());
  for (const auto& [target, source] : launch.descriptors) {
    if (::dup2(source.get(), target) < 0) {
      return false;
    }
  }
  unsigned unwanted = 0;
  for (const auto& [target, source] : launch.descriptors) {
    for (; unwanted < static_cast<unsigned>(target); ++unwanted) {
      ::close(static_cast<int>(unwanted));
    }
    ++unwanted;
  }
  ::close_range(unwanted, report - 1, 0);
  ::close_range(report + 1, ~0U, 0);
  sigset_t none;
  ::sigemptyset(&none);
  return std::ranges::all_of(command.limits,
                             [](const auto& limit) {
                               const rlimit both{limit.second, limit.second};
                               return ::setrlimit(limit.first, &both) == 0;
                             }) &&
         ::sigprocmask(SIG_SETMASK, &none, nullptr) == 0;
}

/// Uses vfork: fork would copy the page tables of a trainer that holds gigabytes, and posix_spawn
/// can set neither limits nor a death signal.
[[gnu::noinline]] pid_t spawn(const Launch& launch) {
  const pid_t pid = ::vfork();  // NOLINT(bugprone-unsafe-functions)
  if (pid == 0) {
    if (prepare_child(launch)) {
      ::execve(launch.program, launch.arguments.data(), launch.environment.data());
    }
    const int number = errno;
    [[maybe_unused]] const ssize_t written = ::write(launch.report.get(), &number, sizeof number);
    ::_exit(127);
  }
  return pid;
}

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

Status lift_descriptors(Launch& launch, int report) {
  const Fd null(::open("/dev/null", O_RDWR | O_CLOEXEC));
  std::map<int, int> wanted = launch.command->descriptors;
  wanted.insert({{0, null.get()}, {1, null.get()}, {2, null.get()}});
  const int floor = wanted.rbegin()->first + 1;
  for (const auto& [target, source] : wanted) {
    launch.descriptors[target] = Fd(::fcntl(source, F_DUPFD_CLOEXEC, floor));
    if (!launch.descriptors[target]) {
      return fail_errno("cannot pass descriptor {} to {}", source, launch.program);
    }
  }
  launch.report = Fd(::fcntl(report, F_DUPFD_CLOEXEC, floor));
  return launch.report ? Status() : fail_errno("cannot start {}", launch.program);
}

class LocalLauncher final : public Launcher {
 public:
  Result<std::unique_ptr<Process>> start(const Command& command) override {
    if (command.arguments.empty()) {
      return fail(Code::kInvalidArgument, "the command is empty");
    }
    STOKER_ASSIGN(
        const Path program,
        find_program(command.arguments[0], environment_variable("PATH").value_or("/usr/bin:/bin")));
    std::vector<std::string> arguments = command.arguments;
    std::vector<std::string> variables;
    for (const auto& [name, value] :
         command.environment ? *command.environment : current_environment()) {
      variables.push_back(fmt::format("{}={}", name, value));
    }
    Launch launch{.command = &command,
                  .program = program.c_str(),
                  .arguments = c_strings(arguments),
                  .environment = c_strings(variables),
                  .parent = ::getpid()};
    STOKER_ASSIGN(Pipe report, make_pipe());
    STOKER_TRY(lift_descriptors(launch, report.write.get()));
    report.write.reset();

    // No handler of ours may run in the child while it shares this process's memory.
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    const pid_t pid = spawn(launch);
    int number = errno;
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (pid < 0) {
      return system_error(number, fmt::format("cannot start {}", program));
    }
    auto process = std::make_unique<LocalProcess>(pid, command.own_session);
    // vfork returns once the child has started the program or reported. Waiting for the pipe to
    // close instead could hang on a copy held by another thread's fork.
    if (wait_readable(report.read.get(), Deadline::after(0s)) &&
        ::read(report.read.get(), &number, sizeof number) > 0) {
      return system_error(number, fmt::format("cannot start {}", program));
    }
    STOKER_TRY(process->watch());
    return process;
  }
};

}  // namespace

Result<std::unique_ptr<Process>> adopt_group_leader(pid_t pid) {
  auto process = std::make_unique<LocalProcess>(pid, /*leads_group=*/true);
  STOKER_TRY(process->watch());
  return process;
}

Launcher& local_launcher() {
  // Never destroyed: background threads may still be using it while the process exits.
  static auto* const launcher = new LocalLauncher;
  return *launcher;
}

}  // namespace stoker
