#include "services/stack/private_daemon.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "common/process/process_watch.h"
#include "common/process/subprocess.h"
#include "common/random.h"
#include "services/rpc/await.h"
#include "services/rpc/side_socket.h"

namespace stoker {
namespace {

constexpr Duration kLongestStart = 60s;
constexpr Bytes kLogRotationSize = mebibytes(16);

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

Result<Fd> open_log(const Path& path) {
  FileSystem& files = local_file_system();
  if (const auto log = files.info(path); log && log->size > kLogRotationSize) {
    (void)files.rename(path, path.native() + ".1");
  }
  Fd log(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (!log) {
    return fail_errno("cannot open {}", path);
  }
  return log;
}

Status launch(const Home& home, Daemon daemon, const Path& programs, Deadline deadline) {
  STOKER_ASSIGN(const Path program, program_of(daemon, programs));
  STOKER_ASSIGN(const Fd log, open_log(home.log_file(daemon)));
  STOKER_ASSIGN(Pipe report, make_pipe());
  Environment environment = current_environment();
  environment["STOKER_HOME"] = home.root();
  // If the job is a systemd service, systemd would take the daemon's notifications for the job's.
  environment.erase("NOTIFY_SOCKET");
  STOKER_ASSIGN(const auto starter,
                local_launcher().start({.arguments = {program, "--private"},
                                        .environment = std::move(environment),
                                        .directory = "/",
                                        .descriptors = {{STDOUT_FILENO, log.get()},
                                                        {STDERR_FILENO, log.get()},
                                                        {kReportDescriptor, report.write.get()}},
                                        .own_session = true}));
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

}  // namespace

bool is_listening(const rpc::Endpoint& endpoint) {
  const auto paths = rpc::SocketPaths::open(endpoint);
  return paths && rpc::SideSocket::connect(paths->side_path(), random_u64());
}

Status start_private_daemon(const Home& home, Daemon daemon, const Path& programs,
                            Deadline deadline) {
  STOKER_TRY(home.create());
  deadline = std::min(deadline, Deadline::after(kLongestStart));
  const rpc::Endpoint endpoint = home.endpoint(daemon);
  while (!is_listening(endpoint)) {
    if (!endpoint.holder()) {
      // Losing the race to another starter is no failure: wait for the winner.
      if (Status launched = launch(home, daemon, programs, deadline);
          launched || !endpoint.holder()) {
        return launched;
      }
    }
    if (deadline.expired()) {
      return fail(Code::kTimeout, "stoker-{} is running but takes no clients; see {}",
                  name_of(daemon), home.log_file(daemon));
    }
    STOKER_TRY(rpc::check_interrupt());
    std::this_thread::sleep_for(5ms);
  }
  return {};
}

Status stop_daemon(const Home& home, Daemon daemon, Deadline deadline) {
  const std::optional<pid_t> pid = home.endpoint(daemon).holder();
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
