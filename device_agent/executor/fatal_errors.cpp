#include "device_agent/executor/fatal_errors.h"

#include <unistd.h>

#include <csignal>

namespace stoker::agent {
namespace {

thread_local uint32_t current_stream = kMaxStreams;

void on_signal(int number, siginfo_t* details, void* /*context*/) {
  const bool has_address = (number == SIGSEGV || number == SIGBUS) && details->si_code > 0 &&
                           details->si_code != SI_KERNEL;
  die(CrashReport{.kind = CrashReport::Kind::kSignal,
                  .number = static_cast<uint32_t>(number),
                  .has_address = has_address ? 1U : 0U,
                  .address = reinterpret_cast<uint64_t>(details->si_addr)});
}

}  // namespace

void report_fatal_signals() {
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO;
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP}) {
    ::sigaction(number, &action, nullptr);
  }
}

void set_current_stream(uint32_t stream) { current_stream = stream; }

void die(CrashReport report) {
  report.stream = current_stream;
  [[maybe_unused]] const ssize_t written = ::write(kControlDescriptor, &report, sizeof report);
  ::_exit(1);
}

void die(const Error& error) {
  if (error.code == Code::kKernelFault) {
    // A GPU reports a fault to whichever stream calls the driver next, which need not be the stream
    // that caused it.
    set_current_stream(kMaxStreams);
  }
  CrashReport report{.number = static_cast<uint32_t>(error.code)};
  error.message.copy(report.message.data(), report.message.size() - 1);
  die(report);
}

}  // namespace stoker::agent
