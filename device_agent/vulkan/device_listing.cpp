#include "device_listing.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "adapter.h"
#include "failure.h"

namespace stoker::vulkan {
namespace {

/// How long to wait for the child. The agent's loop is blocked meanwhile, so this must be well
/// under the interval of its systemd watchdog.
constexpr int kTimeoutSeconds = 15;

struct Answer {
  StokerStatus status;
  StokerError error;
  uint32_t count;
  std::array<StokerDeviceInfo, 64> devices;
};

[[noreturn]] void answer_and_exit(int socket) {
  // Close the agent's other descriptors, so that a hung child cannot keep its locks and connections
  // open.
  constexpr int kKept = STDERR_FILENO + 1;
  ::dup2(socket, kKept);
  ::close_range(kKept + 1, ~0U, 0);
  Answer answer{};
  answer.status = attempt(&answer.error, [&] {
    for (const Adapter& adapter : find_adapters(Api())) {
      if (answer.count < answer.devices.size()) {
        answer.devices[answer.count++] = adapter.info;
      }
    }
  });
  ::send(kKept, &answer, sizeof answer, MSG_NOSIGNAL);
  ::_exit(0);
}

}  // namespace

std::vector<StokerDeviceInfo> list_devices() {
  std::array<int, 2> ends{-1, -1};
  const pid_t child =
      ::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0 ? ::fork() : -1;
  if (child == 0) {
    answer_and_exit(ends[1]);
  }
  const int error = errno;
  ::close(ends[1]);
  if (child < 0) {
    ::close(ends[0]);
    throw Failure(STOKER_UNAVAILABLE, "cannot start a process to look: ", std::strerror(error));
  }
  pollfd reply{.fd = ends[0], .events = POLLIN};
  const bool in_time = TEMP_FAILURE_RETRY(::poll(&reply, 1, kTimeoutSeconds * 1000)) > 0;
  Answer answer{};
  const bool answered = ::recv(ends[0], &answer, sizeof answer, MSG_DONTWAIT) == sizeof answer;
  ::close(ends[0]);
  ::kill(child, SIGKILL);
  // A child that is stuck in a driver may not exit even when killed, so do not wait for that one.
  TEMP_FAILURE_RETRY(::waitpid(child, nullptr, in_time ? 0 : WNOHANG));
  if (!answered) {
    throw Failure(STOKER_UNAVAILABLE, "a Vulkan driver ", in_time ? "crashed" : "hung",
                  " while listing its devices; VK_DRIVER_FILES can name the one to use");
  }
  if (answer.status != STOKER_OK) {
    throw Failure(STOKER_UNAVAILABLE, answer.error.message);
  }
  return {answer.devices.begin(), answer.devices.begin() + answer.count};
}

}  // namespace stoker::vulkan
