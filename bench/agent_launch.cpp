// An empty launch and wait, beside a bare ZeroMQ round trip between two processes. Prints JSON for
// bench/agent.py. It uses the stack that STOKER_HOME names.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <zmq.hpp>

#include "common/clock.h"
#include "stoker/device.h"

namespace {

using namespace stoker;

constexpr int kRounds = 20000;

template <class Step>
Result<double> median_seconds(Step step) {
  std::vector<double> samples(kRounds);
  for (double& sample : samples) {
    const Instant start = std::chrono::steady_clock::now();
    STOKER_TRY(step());
    sample = to_seconds(std::chrono::steady_clock::now() - start);
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

Result<double> zeromq_round_trip() {
  const std::string address = fmt::format("ipc://@stoker-bench-{}", ::getpid());
  const pid_t echo = ::fork();
  if (echo < 0) {
    return fail_errno("cannot start the echo process");
  }
  zmq::context_t context;
  zmq::socket_t socket(context, zmq::socket_type::dealer);
  zmq::message_t message;
  if (echo == 0) {
    socket.bind(address);
    while (socket.recv(message)) {
      socket.send(message, zmq::send_flags::none);
    }
    ::_exit(0);
  }
  socket.connect(address);
  auto seconds = median_seconds([&]() -> Status {
    socket.send(zmq::str_buffer("ping"));
    return socket.recv(message) ? Status() : fail(Code::kUnavailable, "no echo");
  });
  ::kill(echo, SIGKILL);
  ::waitpid(echo, nullptr, 0);
  return seconds;
}

Status run() {
  STOKER_ASSIGN(const double round_trip, zeromq_round_trip());
  STOKER_ASSIGN(const Device device, Device::open("cpu"));
  STOKER_ASSIGN(const Kernel nothing,
                device.kernel({.text = "void nothing() {}", .name = "nothing"}));
  STOKER_ASSIGN(const double launch, median_seconds([&]() -> Status {
                  STOKER_TRY(nothing());
                  return device.synchronize();
                }));
  fmt::print("{{\"launch\": {}, \"zeromq\": {}}}\n", launch, round_trip);
  return {};
}

}  // namespace

int main() {
  const Status status = run();
  if (!status) {
    fmt::print(stderr, "{}\n", status.error().message);
  }
  return status ? 0 : 1;
}
