#include "services/host/daemon.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "common/catching.h"
#include "services/host/log.h"
#include "services/host/shell.h"
#include "services/stack/private_daemon.h"

/// Replaces the C library's `accept4`, in daemons only. ZeroMQ's ipc listener aborts the process on
/// EMFILE but tries again on ENFILE, so this reports the one as the other.
extern "C" [[gnu::visibility("default")]] int accept4(int fd, sockaddr* addr, socklen_t* addr_len,
                                                      int flags) {
  const auto accepted = static_cast<int>(::syscall(SYS_accept4, fd, addr, addr_len, flags));
  if (accepted < 0 && errno == EMFILE) {
    ::usleep(1000);
    errno = ENFILE;
  }
  return accepted;
}

/// Replaces `accept` for civetweb, which would otherwise spin on a connection for which there is no
/// descriptor.
extern "C" [[gnu::visibility("default")]] int accept(int fd, sockaddr* addr, socklen_t* addr_len) {
  const auto accepted = static_cast<int>(::syscall(SYS_accept4, fd, addr, addr_len, 0));
  if (accepted < 0 && (errno == EMFILE || errno == ENFILE)) {
    ::usleep(100'000);
  }
  return accepted;
}

namespace stoker::host {
namespace {

/// Continues in a child, in a new session. The client that started the daemon sees its own child
/// exit at once, and no terminal's signals reach the daemon.
Status detach() {
  const pid_t child = ::fork();
  if (child > 0) {
    ::_exit(0);
  }
  if (child < 0 || ::setsid() < 0) {
    return fail_errno("cannot detach");
  }
  return {};
}

void raise_soft_limits() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    if (rlimit limit{}; ::getrlimit(resource, &limit) == 0) {
      limit.rlim_cur = limit.rlim_max;
      ::setrlimit(resource, &limit);
    }
  }
}

/// Says when a check has read no file, or not the one that systemd's daemons read.
void note_file_read(const CommandLine& line, std::string_view program) {
  const Result<Home> home = Home::find();
  if (!line.config.file.empty() || !home || home->is_system()) {
    return;
  }
  if (line.check_config && ::access(home->config_file().c_str(), F_OK) != 0) {
    std::cerr << fmt::format("{}: there is no {}, so the defaults hold\n", program,
                             home->config_file());
  }
  if (const Path hosts = Home::find(kSystemHome)->config_file();
      ::access(hosts.c_str(), F_OK) == 0) {
    std::cerr << fmt::format("{}: for this host's own daemon, add --config {}\n", program, hosts);
  }
}

}  // namespace

int run_daemon(Daemon daemon, std::unique_ptr<Service> service, int argc, char** argv,
               FileSystem& files, Launcher& launcher) {
  const std::string program = fmt::format("stoker-{}", name_of(daemon));
  log::start(program);
  Shell shell(daemon, std::move(service));
  const auto parsed = parse_command_line(daemon, shell.settings(), argc, argv);
  if (const int* status = std::get_if<int>(&parsed)) {
    return *status;
  }
  const auto& line = std::get<CommandLine>(parsed);
  Fd report(line.is_private && ::fcntl(kReportDescriptor, F_SETFD, FD_CLOEXEC) == 0
                ? kReportDescriptor
                : -1);
  const bool only_config = line.check_config || line.print_config;

  const Status started = catching([&]() -> Status {
    STOKER_TRY(shell.configure(line));
    if (only_config) {
      return {};
    }
    if (line.is_private) {
      STOKER_TRY(detach());
    }
    raise_soft_limits();
    return shell.start(files, launcher);
  });
  if (report) {
    (void)write_all(report.get(), bytes_of(started ? kReadyReport : started.error().message));
    report.reset();
  }
  if (!started) {
    std::cerr << fmt::format("{}: {}\n", program, started.error().message);
    return 1;
  }
  if (only_config) {
    fmt::print(
        "{}", line.print_config ? print_config(shell.settings(), daemon) : "the config is valid\n");
    note_file_read(line, program);
    return 0;
  }
  shell.run();
  return 0;
}

}  // namespace stoker::host
