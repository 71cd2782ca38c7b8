#include "tests/fuzz/inert_launcher.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "common/fd.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

class InertProcess final : public Process {
 public:
  /// With no status, it lasts until it is signalled.
  explicit InertProcess(std::optional<ExitStatus> status)
      : status_(status.value_or(ExitStatus{.signal = SIGKILL})),
        ended_(::eventfd(status ? 1 : 0, EFD_CLOEXEC)) {}

  pid_t pid() const override { return ::getpid(); }
  int exit_descriptor() const override { return ended_.get(); }
  void signal(int /*number*/) override { ::eventfd_write(ended_.get(), 1); }
  Result<ExitStatus> wait(Deadline deadline) override {
    if (!wait_readable(ended_.get(), deadline)) {
      return fail(Code::kTimeout, "it has not ended");
    }
    return status_;
  }

 private:
  ExitStatus status_;
  Fd ended_;
};

class InertLauncher final : public Launcher {
 public:
  Result<std::unique_ptr<Process>> start(const Command& command) override {
    const std::vector<std::string>& words = command.arguments;
    if (words.front().ends_with("/stoker-executor")) {
      return std::make_unique<InertProcess>(std::nullopt);
    }
    const bool fails = std::ranges::count(words, "-fail") > 0;
    std::string printed;
    if (fails) {
      printed = "kernel.cpp:1:1: error: as asked\n";
    } else if (words.back().starts_with("-print-prog-name=")) {
      printed = words.front();
    } else if (std::ranges::count(words, "output") > 0) {
      write_file(command.directory / "output", "code");
      write_file(command.directory / "stoker.assembler.d", "output.o: kernel.s\n");
    }
    STOKER_TRY(write_all(command.descriptors.at(STDOUT_FILENO), bytes_of(printed)));
    return std::make_unique<InertProcess>(ExitStatus{.code = fails ? 1 : 0});
  }
};

}  // namespace

Launcher& inert_launcher() {
  static InertLauncher launcher;
  return launcher;
}

}  // namespace stoker::fuzz
