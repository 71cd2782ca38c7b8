#include "services/cli/foreground.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace stoker::cli {

Foreground::Foreground() {
  sigset_t passed;
  ::sigemptyset(&passed);
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    // A signal that is ignored, as under nohup, stays ignored here and in the command.
    if (struct sigaction now{};
        ::sigaction(number, nullptr, &now) == 0 && now.sa_handler != SIG_IGN) {
      ::sigaddset(&passed, number);
    }
  }
  signals_ = Fd(::signalfd(-1, &passed, SFD_CLOEXEC | SFD_NONBLOCK));
  ::sigaddset(&passed, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &passed, nullptr);
  // If SIGCHLD were ignored, the kernel would discard the command's exit status.
  (void)std::signal(SIGCHLD, SIG_DFL);
}

Result<ExitStatus> Foreground::run(const Command& command) {
  STOKER_ASSIGN(const auto child, local_launcher().start(command));
  std::array<pollfd, 2> events{
      {{signals_.get(), POLLIN, 0}, {child->exit_descriptor(), POLLIN, 0}}};
  while (events[1].revents == 0) {
    ::poll(events.data(), events.size(), -1);
    for (const auto [number, is_from_keys] : take_signals()) {
      // A signal from the terminal's keys has reached the command already, so it is not passed on.
      if (!is_from_keys) {
        child->signal(number);
      }
    }
  }
  return child->wait(Deadline::never());
}

std::vector<Foreground::Signal> Foreground::take_signals() {
  std::vector<Signal> arrived;
  for (signalfd_siginfo signal{}; ::read(signals_.get(), &signal, sizeof signal) > 0;) {
    const auto number = static_cast<int>(signal.ssi_signo);
    const bool is_from_keys = signal.ssi_code == SI_KERNEL && number != SIGHUP;
    interrupted_ = interrupted_ || (is_from_keys && number == SIGINT);
    arrived.push_back({number, is_from_keys});
  }
  return arrived;
}

void Foreground::die_if_interrupted(const ExitStatus& status) const {
  if (interrupted_ && status.signal == SIGINT) {
    sigset_t interrupt;
    ::sigemptyset(&interrupt);
    ::sigaddset(&interrupt, SIGINT);
    ::pthread_sigmask(SIG_UNBLOCK, &interrupt, nullptr);
    (void)std::raise(SIGINT);
  }
}

void say(const std::string& text) { (void)std::fputs(text.c_str(), stderr); }

Result<std::map<int, int>> inherited_descriptors() {
  STOKER_ASSIGN(const auto names, local_file_system().list("/proc/self/fd"));
  std::map<int, int> descriptors;
  for (const std::string& name : names) {
    if (const int descriptor = std::stoi(name); ::fcntl(descriptor, F_GETFD) == 0) {
      descriptors[descriptor] = descriptor;
    }
  }
  return descriptors;
}

}  // namespace stoker::cli
