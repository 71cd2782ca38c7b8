#include "tests/cpp/support/disk/simulated_disk.h"

#include <sys/socket.h>

#include "common/random.h"
#include "tests/cpp/support/disk/turn.h"
#include "tests/cpp/support/expect.h"

namespace stoker::testing {

MemoryFolder::MemoryFolder()
    : path_(std::filesystem::canonical("/dev/shm") / ("stoker é " + random_hex(6))) {
  std::filesystem::create_directory(path_);
}

MemoryFolder::~MemoryFolder() { (void)local_file_system().remove(path_); }

SimulatedDisk::SimulatedDisk(const std::vector<Path>& homes)
    : listener_(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
  const sockaddr_un address = disk_address(root_);
  if (::bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(listener_.get(), SOMAXCONN) != 0) {
    must<void>(fail_errno("cannot listen for changes to {}", root_));
  }
  for (const Path& home : homes) {
    must(local_file_system().replace(home / kDiskFile, bytes_of(root_.native()),
                                     Durability::kUnsynced));
  }
  server_ = std::jthread([this] {
    while (const Fd connection{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      serve(connection);
    }
  });
}

SimulatedDisk::~SimulatedDisk() { ::shutdown(listener_.get(), SHUT_RDWR); }

void SimulatedDisk::serve(const Fd& connection) {
  std::string request(kibibytes(8).count, '\0');
  request.resize(std::max<ssize_t>(::recv(connection.get(), request.data(), request.size(), 0), 0));
  const std::string operation = request.substr(0, request.find(' '));

  const std::scoped_lock lock(mutex_);
  outcome_.changes.push_back(request);
  const std::string change = fmt::format("change {} ({})", outcome_.changes.size(), request);
  if (trial_.cut_before_each_change) {
    record_cut("before " + change);
  }
  bool refused = std::ssize(outcome_.changes) == trial_.failing;
  if (refused) {
    outcome_.failed = change;
  } else if ((operation == kSyncFile || operation == kSyncDirectory) &&
             operation != trial_.ignored) {
    tree_.sync(request.substr(operation.size() + 1));
  }
  ::send(connection.get(), &refused, sizeof refused, MSG_NOSIGNAL);
  ::recv(connection.get(), &refused, sizeof refused, 0);  // Until the turn ends.
}

void SimulatedDisk::record_cut(std::string_view when) {
  const bool acknowledged = trial_.is_acknowledged();
  for (auto& [survival, image] : tree_.after_crash()) {
    Cut& cut = outcome_.images[std::move(image)];
    if (cut.when.empty() || (acknowledged && !cut.acknowledged)) {
      cut = {fmt::format("{}, {}", when, survival), acknowledged};
    }
  }
}

void SimulatedDisk::begin(Trial trial) {
  const std::scoped_lock lock(mutex_);
  trial_ = std::move(trial);
  outcome_ = {};
}

std::vector<std::string> SimulatedDisk::changes() {
  const std::scoped_lock lock(mutex_);
  return outcome_.changes;
}

void SimulatedDisk::cut(std::string_view when) {
  const std::scoped_lock lock(mutex_);
  record_cut(when);
}

SimulatedDisk::Outcome SimulatedDisk::end() {
  const std::scoped_lock lock(mutex_);
  record_cut("at the end");
  trial_ = {};
  return std::exchange(outcome_, {});
}

std::string first_fault(const SimulatedDisk::Outcome& outcome, const ImageJudge& judge) {
  for (const auto& [image, cut] : outcome.images) {
    const MemoryFolder folder;
    write_image(image, folder.path());
    if (const std::string fault = judge(folder.path(), cut.acknowledged); !fault.empty()) {
      return fmt::format("{}, after a power cut {}{}{}", fault, cut.when,
                         outcome.failed.empty() ? "" : ", and a failure of ", outcome.failed);
    }
  }
  return {};
}

}  // namespace stoker::testing
