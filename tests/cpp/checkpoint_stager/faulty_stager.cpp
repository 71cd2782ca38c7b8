// The stager, over a file system that obeys the file $STOKER_HOME/fault:
//   hold <operation> <text>   stalls that operation on paths with the text, and makes ./held
//   fail <operation> <text>   fails it as a full disk would
//   crash <n> -               dies at the nth change to storage from now
//   fail-nth <n> -            fails that change alone, and makes ./held
// If the file $STOKER_HOME/reads exists, it adds a line for each file that it opens to read, and
// for each folder that it lists. Beneath that, it takes turns at the test's simulated disk, if
// there is one.

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <fstream>
#include <thread>

#include "checkpoint_stager/stager_service.h"
#include "services/host/daemon.h"
#include "tests/cpp/support/disk/turn.h"

namespace stoker {
namespace {

Status meet_fault(std::string_view operation, const Path& path) {
  static const Path home = environment_variable("STOKER_HOME").value();
  static std::atomic<int> changes = 0;
  for (;; std::this_thread::sleep_for(2ms)) {
    std::string action;
    std::string subject;
    std::string text;
    std::ifstream(home / "fault") >> action >> subject >> text;
    const bool counts = action == "crash" || action == "fail-nth";
    if (!counts) {
      changes = 0;
    }
    if (counts ? ++changes != std::stoi(subject)
               : subject != operation ||
                     testing::real_name(path).native().find(text) == std::string::npos) {
      return {};
    }
    std::ofstream(home / "held").flush();
    if (action == "crash") {
      ::unlink((home / "fault").c_str());
      ::kill(::getpid(), SIGKILL);
    }
    if (action != "hold") {
      return system_error(ENOSPC, fmt::format("cannot {} {}", operation, path));
    }
  }
}

void note_read(std::string_view operation, const Path& path) {
  static const Path log = Path(environment_variable("STOKER_HOME").value()) / "reads";
  if (::access(log.c_str(), F_OK) == 0) {
    std::ofstream(log, std::ios::app)
        << fmt::format("{} {}\n", operation, testing::real_name(path));
  }
}

class FaultyFile final : public File {
 public:
  FaultyFile(std::unique_ptr<File> real, Path path)
      : real_(std::move(real)), path_(std::move(path)) {}

  Result<size_t> read_at(uint64_t offset, std::span<std::byte> into) override {
    return real_->read_at(offset, into);
  }
  Status write_at(uint64_t offset, ByteView bytes) override {
    STOKER_TRY(meet_fault("write", path_));
    return real_->write_at(offset, bytes);
  }
  Status reserve(Bytes size) override {
    STOKER_TRY(meet_fault("reserve", path_));
    return real_->reserve(size);
  }
  Status truncate(Bytes size) override {
    STOKER_TRY(meet_fault("truncate", path_));
    return real_->truncate(size);
  }
  Status sync() override {
    STOKER_TRY(meet_fault("sync", path_));
    return real_->sync();
  }
  Result<Bytes> size() override { return real_->size(); }
  bool direct() const override { return real_->direct(); }

 private:
  std::unique_ptr<File> real_;
  Path path_;
};

class FaultyFileSystem final : public FileSystem {
 public:
  Result<std::unique_ptr<File>> open(const Path& path, OpenMode mode, Caching caching) override {
    if (mode != OpenMode::kRead) {
      STOKER_TRY(meet_fault("create", path));
    }
    STOKER_ASSIGN(auto file, real_.open(path, mode, caching));
    if (mode == OpenMode::kRead) {
      note_read("open", path);
    }
    return std::make_unique<FaultyFile>(std::move(file), path);
  }
  Result<FileInfo> info(const Path& path) override { return real_.info(path); }
  Result<std::vector<std::string>> list(const Path& path) override {
    note_read("list", path);
    return real_.list(path);
  }
  Status make_directories(const Path& path) override {
    STOKER_TRY(meet_fault("create", path));
    return real_.make_directories(path);
  }
  Status rename(const Path& from, const Path& to) override {
    STOKER_TRY(meet_fault("rename", to));
    return real_.rename(from, to);
  }
  Status link(const Path& from, const Path& to) override {
    STOKER_TRY(meet_fault("link", to));
    return real_.link(from, to);
  }
  Status remove(const Path& path) override {
    STOKER_TRY(meet_fault("remove", path));
    return real_.remove(path);
  }
  Status remove_if_empty(const Path& path) override { return real_.remove_if_empty(path); }
  Status sync_directory(const Path& path) override {
    STOKER_TRY(meet_fault("sync", path));
    return real_.sync_directory(path);
  }

 private:
  FileSystem& real_ = testing::turn_taking_file_system();
};

/// So that permissions and the memlock limit bind it even when the tests run as root.
void drop_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  ::syscall(SYS_capget, &header, sets.data());
  sets[0].effective &= ~(CAP_TO_MASK(CAP_DAC_OVERRIDE) | CAP_TO_MASK(CAP_IPC_LOCK));
  ::syscall(SYS_capset, &header, sets.data());
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) {
  using namespace stoker;
  drop_capabilities();
  FaultyFileSystem files;
  return host::run_daemon(Daemon::kStager, checkpoint::make_stager_service(), argc, argv, files);
}
