#include "device_agent/executor/fatal_errors.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>

namespace stoker::agent {
namespace {

thread_local uint32_t current_stream = kMaxStreams;

/// The most frames to search for a kernel's, since a damaged stack may have no end.
constexpr int kDeepestSearch = 64;

struct StackWalk {
  CrashReport& report;
  int depth = 0;
};

void send_report(CrashReport report) {
  report.stream = current_stream;
  [[maybe_unused]] const ssize_t written = ::write(kControlDescriptor, &report, sizeof report);
}

/// Adds a frame to the report if it is in a kernel's binary, which is loaded by its descriptor.
_Unwind_Reason_Code note_frame(_Unwind_Context* frame, void* state) {
  auto& [report, depth] = *static_cast<StackWalk*>(state);
  int is_exact = 0;
  uintptr_t address = ::_Unwind_GetIPInfo(frame, &is_exact);
  // A return address may belong to the line after the call.
  address -= is_exact != 0 ? 0 : 1;
  dl_find_object library{};
  struct stat file{};
  auto* const next = std::ranges::find(report.frames, 0U);
  if (next == report.frames.end() || ++depth > kDeepestSearch) {
    return _URC_END_OF_STACK;
  }
  if (::_dl_find_object(reinterpret_cast<void*>(address), &library) == 0 &&
      std::string_view(library.dlfo_link_map->l_name).starts_with("/proc/self/fd/") &&
      ::stat(library.dlfo_link_map->l_name, &file) == 0 &&
      (report.binary == 0 || report.binary == file.st_ino)) {
    report.binary = file.st_ino;
    *next = address - library.dlfo_link_map->l_addr;
  }
  return _URC_NO_REASON;
}

void on_signal(int number, siginfo_t* details, void* /*context*/) {
  const bool has_address = (number == SIGSEGV || number == SIGBUS) && details->si_code > 0 &&
                           details->si_code != SI_KERNEL;
  CrashReport report{.kind = CrashReport::Kind::kSignal,
                     .number = static_cast<uint32_t>(number),
                     .has_address = has_address ? 1U : 0U,
                     .address = reinterpret_cast<uint64_t>(details->si_addr)};
  // Walking a damaged stack can crash too, so the report goes first without the frames.
  send_report(report);
  StackWalk walk{report};
  ::_Unwind_Backtrace(note_frame, &walk);
  die(report);
}

/// Prints an uncaught exception, such as one that cannot leave an OpenMP region, and aborts.
[[noreturn]] void on_terminate() {
  // Several threads may throw at once. The first to get here prints, and the rest wait for the end.
  static std::recursive_mutex printing;
  const std::scoped_lock lock(printing);
  try {
    if (const std::exception_ptr thrown = std::current_exception()) {
      std::rethrow_exception(thrown);
    }
  } catch (const std::exception& problem) {
    const std::string_view cause = without_stack_trace(problem.what());
    std::fprintf(stderr, "uncaught exception: %.*s\n", static_cast<int>(cause.size()),
                 cause.data());
  } catch (...) {
    __gnu_cxx::__verbose_terminate_handler();
  }
  std::abort();
}

}  // namespace

void report_fatal_signals() {
  std::set_terminate(on_terminate);
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO;
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP}) {
    ::sigaction(number, &action, nullptr);
  }
}

void set_current_stream(uint32_t stream) { current_stream = stream; }

void die(const CrashReport& report) {
  send_report(report);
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
