// For LD_PRELOAD. Fails reads or writes beneath the folder $FAILING_DISK_ROOT with EIO, as the
// shared file $FAILING_DISK_CONTROL says. failing_disk.py writes that file.

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

enum Kind : std::uint8_t { kRead = 1, kWrite = 2, kHoldData = 3 };

struct Control {
  std::atomic<int> kind;        ///< Zero while all is well.
  std::atomic<int> spared;      ///< How many calls of that kind succeed first.
  std::atomic<int> failed;      ///< How many then fail.
  std::atomic<int> struck;      ///< How many have failed or been held so far.
  std::atomic<int> controller;  ///< The process that sets these. Its own calls never fail.
};

Control* control = nullptr;
const char* root = nullptr;

[[gnu::constructor]] void map_control() {
  // NOLINTBEGIN(concurrency-mt-unsafe): no thread has started yet.
  root = std::getenv("FAILING_DISK_ROOT");
  const int file = ::open(std::getenv("FAILING_DISK_CONTROL"), O_RDWR);
  // NOLINTEND(concurrency-mt-unsafe)
  if (file < 0) {
    return;  // A sandbox may hide it.
  }
  control = static_cast<Control*>(
      ::mmap(nullptr, sizeof(Control), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  ::close(file);
}

/// A path may lead through a descriptor, as in /proc/self/fd/7/step-1.
std::string resolve(const char* path) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(path, ignored);
}

std::string resolve(int descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
}

template <class File>
bool fails(Kind kind, File file) {
  const int ordered = control == nullptr ? 0 : control->kind.load();
  if (ordered != kind && (ordered != kHoldData || kind != kWrite)) {
    return false;
  }
  const std::string path = resolve(file);
  if (!path.starts_with(root) || control->controller == ::getpid()) {
    return false;
  }
  if (ordered == kHoldData) {
    if (path.find(".distcp") != std::string::npos) {
      ++control->struck;
      while (control->kind == kHoldData) {
        ::usleep(1000);
      }
    }
    return false;
  }
  if (control->spared-- > 0 || control->failed-- <= 0) {
    return false;
  }
  ++control->struck;
  errno = EIO;
  return true;
}

template <class Result, class... Args>
Result forward(const char* name, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(::dlsym(RTLD_NEXT, name))(args...);
}

}  // namespace

// NOLINTBEGIN: these are the C library's names and signatures.
extern "C" {
int failing_open(const char* path, int flags, mode_t mode) __asm__("open");
ssize_t failing_pread(int file, void* into, size_t size, off_t at) __asm__("pread");
ssize_t failing_pwrite(int file, const void* from, size_t size, off_t at) __asm__("pwrite");
dirent* failing_readdir(DIR* folder) __asm__("readdir");
int failing_fsync(int file) __asm__("fsync");
int failing_rename(const char* from, const char* to) __asm__("rename");

int failing_open(const char* path, int flags, mode_t mode) {
  const Kind kind = (flags & O_ACCMODE) == O_RDONLY ? kRead : kWrite;
  return fails(kind, path) ? -1 : forward<int>("open", path, flags, mode);
}
ssize_t failing_pread(int file, void* into, size_t size, off_t at) {
  return fails(kRead, file) ? -1 : forward<ssize_t>("pread", file, into, size, at);
}
ssize_t failing_pwrite(int file, const void* from, size_t size, off_t at) {
  return fails(kWrite, file) ? -1 : forward<ssize_t>("pwrite", file, from, size, at);
}
dirent* failing_readdir(DIR* folder) {
  const int before = errno;
  if (fails(kRead, ::dirfd(folder))) {
    return nullptr;
  }
  errno = before;  // Only errno tells the end of a listing from its failure.
  return forward<dirent*>("readdir", folder);
}
int failing_fsync(int file) { return fails(kWrite, file) ? -1 : forward<int>("fsync", file); }
int failing_rename(const char* from, const char* to) {
  return fails(kWrite, to) ? -1 : forward<int>("rename", from, to);
}
}
// NOLINTEND
