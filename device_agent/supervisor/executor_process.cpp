#include "device_agent/supervisor/executor_process.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include "common/text.h"
#include "services/host/log.h"

namespace stoker::agent {
namespace {

constexpr std::size_t kTailLength = 1024;
constexpr std::size_t kLogLimit = 64 * 1024;
constexpr int kMostReports = 256;

}  // namespace

Result<std::unique_ptr<ExecutorProcess>> ExecutorProcess::start(EventLoop& loop, Launcher& launcher,
                                                                Command command) {
  STOKER_ASSIGN(ControlSockets sockets, make_control_sockets());
  auto executor = std::make_unique<ExecutorProcess>(loop);
  executor->control_ = std::move(sockets.supervisor);
  STOKER_ASSIGN(Pipe output, make_pipe());
  ::fcntl(output.read.get(), F_SETFL, O_NONBLOCK);
  executor->output_ = std::move(output.read);
  command.descriptors = {{1, output.write.get()},
                         {2, output.write.get()},
                         {kControlDescriptor, sockets.executor.get()}};
  STOKER_ASSIGN(executor->process_, launcher.start(command));

  ExecutorProcess* self = executor.get();
  STOKER_TRY(loop.watch(self->process_->exit_descriptor(), [self] { self->finish(); }));
  STOKER_TRY(loop.watch(self->output_.get(), [self] { self->read_output(); }));
  return executor;
}

ExecutorProcess::~ExecutorProcess() {
  if (process_) {
    loop_.unwatch(process_->exit_descriptor());
    loop_.unwatch(output_.get());
  }
  if (retry_) {
    loop_.cancel(*retry_);
  }
}

void ExecutorProcess::send(const ControlMessage& message, std::shared_ptr<const Fd> descriptor) {
  backlog_.emplace_back(message, std::move(descriptor));
  if (!retry_) {
    flush();
  }
}

void ExecutorProcess::kill() {
  backlog_.clear();
  process_->signal(SIGKILL);
}

void ExecutorProcess::flush() {
  retry_.reset();
  for (; !backlog_.empty(); backlog_.pop_front()) {
    const auto& [message, descriptor] = backlog_.front();
    if (!send_message(control_.get(), message, descriptor ? descriptor->get() : -1)) {
      retry_ = loop_.after(2ms, [this] { flush(); });
      return;
    }
  }
}

bool ExecutorProcess::read_output() {
  std::array<char, 16 * 1024> chunk;
  const ssize_t count = ::read(output_.get(), chunk.data(), chunk.size());
  if (count == 0) {
    loop_.unwatch(output_.get());
  }
  if (count <= 0) {
    return false;
  }
  const std::string_view text(chunk.data(), static_cast<std::size_t>(count));
  if (logged_ < kLogLimit) {
    logged_ += text.size();
    log::info("executor {} printed: {}{}", process_->pid(), trim(text),
              logged_ < kLogLimit ? "" : " (the rest is not logged)");
  }
  output_tail_ += text;
  output_tail_.erase(0, output_tail_.size() - std::min(output_tail_.size(), kTailLength));
  return true;
}

void ExecutorProcess::finish() {
  loop_.unwatch(process_->exit_descriptor());
  while (read_output()) {
  }
  const Result<ExitStatus> status = process_->wait(Deadline::never());
  Ending ending{status ? *status : ExitStatus{}, std::nullopt, std::move(output_tail_)};
  // If the executor exited with messages unread, the first `recv` only reports ECONNRESET. Then
  // come up to two reports from each thread that crashed, of which the second may have its frames.
  for (int tries = 0; tries < kMostReports && !(ending.report && ending.report->binary != 0);
       ++tries) {
    CrashReport report;
    const bool came = ::recv(control_.get(), &report, sizeof report, MSG_DONTWAIT) == sizeof report;
    if (!came && tries != 0) {
      break;
    }
    if (came && (!ending.report || report.binary != 0)) {
      report.message.back() = '\0';
      ending.report = report;
    }
  }
  if (const auto callback = std::exchange(on_end_, nullptr)) {
    callback(ending);
  }
}

}  // namespace stoker::agent
