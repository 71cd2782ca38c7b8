#include "services/stack/private_daemon.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <thread>

#include "common/catching.h"
#include "common/process/process_watch.h"
#include "common/process/subprocess.h"
#include "common/random.h"
#include "services/rpc/await.h"
#include "services/rpc/channel.h"
#include "services/rpc/recall.h"
#include "services/rpc/side_socket.h"
#include "services/schema/daemon.capnp.h"
#include "services/stack/installed_program.h"
#include "services/stack/log_file.h"

namespace stoker {
namespace {

constexpr Duration kLongestStart = 60s;
/// How long a daemon is given to answer a recall, or a request to retire.
constexpr Duration kAnswerTime = 2s;
constexpr Duration kPollPeriod = 5ms;
constexpr size_t kMostCpus = 8192;

Result<Path> program_of(Daemon daemon, const Path& programs) {
  const std::string search_path =
      programs.empty() ? fmt::format("{}:{}", program_directory(),
                                     environment_variable("PATH").value_or("/usr/bin"))
                       : programs.native();
  const auto found = find_program(fmt::format("stoker-{}", name_of(daemon)), search_path);
  if (!found) {
    return fail(Code::kUnavailable,
                "cannot start stoker-{}: it is not in {}; put Stoker's bin folder on PATH, or in "
                "Stack::programs",
                name_of(daemon), search_path);
  }
  return std::filesystem::absolute(*found);
}

/// Frees this thread of its CPU affinity and its memory policy. A sandbox may forbid either call,
/// and the daemon then works all the same.
void unpin_this_thread() {
  std::array<uint64_t, kMostCpus / 64> every_cpu{};
  every_cpu.fill(UINT64_MAX);
  ::syscall(SYS_sched_setaffinity, 0, sizeof every_cpu, every_cpu.data());
  ::syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

// A child inherits the placement of the thread that starts it, so a thread is made for that, and
// the caller's own stays as it is.
Result<std::unique_ptr<Process>> start_placed(const Command& command, Placement placement) {
  if (placement == Placement::kAsCaller) {
    return local_launcher().start(command);
  }
  return catching([&] {
    return std::async(std::launch::async,
                      [&] {
                        unpin_this_thread();
                        return local_launcher().start(command);
                      })
        .get();
  });
}

Status launch(const Home& home, Daemon daemon, const Path& programs, Placement placement,
              Deadline deadline) {
  STOKER_ASSIGN(const Path program, program_of(daemon, programs));
  STOKER_ASSIGN(const Fd log, open_log(home.log_file(daemon)));
  STOKER_ASSIGN(Pipe report, make_pipe());
  Environment environment = current_environment();
  environment["STOKER_HOME"] = home.root();
  // If the job is a systemd service, systemd would take the daemon's notifications for the job's.
  environment.erase("NOTIFY_SOCKET");
  STOKER_ASSIGN(const auto starter,
                start_placed({.arguments = {program, "--private"},
                              .environment = std::move(environment),
                              .directory = "/",
                              .descriptors = {{STDOUT_FILENO, log.get()},
                                              {STDERR_FILENO, log.get()},
                                              {kReportDescriptor, report.write.get()}},
                              .own_session = true},
                             placement));
  report.write.reset();
  // The report is one write. Waiting for the pipe to close could hang on a forked copy of it.
  if (!starter->wait(deadline) || !wait_readable(report.read.get(), deadline)) {
    return fail(Code::kTimeout, "stoker-{} is slow to start; see {}", name_of(daemon),
                home.log_file(daemon));
  }
  std::string said(PIPE_BUF, '\0');
  said.resize(std::max<ssize_t>(0, ::read(report.read.get(), said.data(), said.size())));
  if (said == kReadyReport) {
    return {};
  }
  return fail(Code::kUnavailable, "stoker-{} did not start: {}", name_of(daemon),
              said.empty() ? fmt::format("see {}", home.log_file(daemon)) : said);
}

std::optional<InstalledProgram> program_in_lock(const rpc::Endpoint& endpoint) {
  const auto text = read_file(local_file_system(), endpoint.lock_file(), kibibytes(8));
  return text ? InstalledProgram::parse(*text) : std::nullopt;
}

}  // namespace

bool is_listening(const rpc::Endpoint& endpoint) {
  const auto paths = rpc::SocketPaths::find(endpoint);
  return paths && rpc::SideSocket::connect(paths->side_path(), random_u64());
}

std::optional<pid_t> find_daemon(const rpc::Endpoint& endpoint) {
  if (!endpoint.holder() || !is_listening(endpoint)) {
    (void)rpc::recall(endpoint, Deadline::after(kAnswerTime));
  }
  return endpoint.holder();
}

Status retire_outdated_daemon(const Home& home, Daemon daemon, const Path& programs,
                              Deadline deadline) {
  const rpc::Endpoint endpoint = home.endpoint(daemon);
  const std::optional<InstalledProgram> program = program_in_lock(endpoint);
  // An outdated daemon is better than none, so leave it if this client has no other to start.
  if (!program || !program->has_changed() || !program_of(daemon, programs)) {
    return {};
  }
  const std::optional<pid_t> pid = endpoint.holder();
  if (!pid) {
    return {};
  }
  // The daemon decides, since in another container the path may mean something else.
  rpc::Channel channel({.endpoint = endpoint});
  rpc::Request<schema::DaemonRetire> request;
  const auto reply =
      channel.call<schema::DaemonRetire>(request, std::min(deadline, Deadline::after(kAnswerTime)));
  if (!reply || !(*reply)->getIsLeaving()) {
    return !reply && reply.error().code == Code::kCancelled ? reply.error() : Status();
  }
  deadline = std::min(deadline, Deadline::after(kLongestStart));
  while (endpoint.holder() == pid && program_in_lock(endpoint) == program) {
    if (deadline.expired()) {
      return fail(Code::kTimeout, "the outdated stoker-{} is slow to stop; see {}", name_of(daemon),
                  home.log_file(daemon));
    }
    STOKER_TRY(rpc::check_interrupt());
    std::this_thread::sleep_for(kPollPeriod);
  }
  return {};
}

Status start_private_daemon(const Home& home, Daemon daemon, const Path& programs,
                            Placement placement, Deadline deadline) {
  STOKER_TRY(home.create());
  deadline = std::min(deadline, Deadline::after(kLongestStart));
  const rpc::Endpoint endpoint = home.endpoint(daemon);
  if (!is_listening(endpoint)) {
    STOKER_TRY(rpc::recall(endpoint, deadline));
  }
  STOKER_TRY(retire_outdated_daemon(home, daemon, programs, deadline));
  while (!is_listening(endpoint)) {
    if (!endpoint.holder()) {
      // Losing the race to another starter is no failure: wait for the winner.
      if (Status launched = launch(home, daemon, programs, placement, deadline);
          launched || !endpoint.holder()) {
        return launched;
      }
    }
    if (deadline.expired()) {
      return fail(Code::kTimeout, "stoker-{} is running but takes no clients; see {}",
                  name_of(daemon), home.log_file(daemon));
    }
    STOKER_TRY(rpc::check_interrupt());
    std::this_thread::sleep_for(kPollPeriod);
  }
  return {};
}

Status stop_daemon(const Home& home, Daemon daemon, Deadline deadline) {
  const std::optional<pid_t> pid = find_daemon(home.endpoint(daemon));
  if (!pid) {
    return {};
  }
  if (*pid <= 0) {
    return fail(Code::kUnsupported, "stoker-{} runs in another container; stop it there",
                name_of(daemon));
  }
  const Result<Fd> process = watch_process(*pid);
  if (!process) {
    return process.error().code == Code::kNotFound ? Status() : process.error();
  }
  // A stopped process would never see the SIGTERM.
  if ((::kill(*pid, SIGTERM) != 0 || ::kill(*pid, SIGCONT) != 0) && errno != ESRCH) {
    return fail_errno("cannot stop stoker-{}", name_of(daemon));
  }
  if (!wait_readable(process->get(), deadline)) {
    return fail(Code::kTimeout, "stoker-{} (process {}) is still finishing its work; see {}",
                name_of(daemon), *pid, home.log_file(daemon));
  }
  return {};
}

}  // namespace stoker
