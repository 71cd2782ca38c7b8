// For LD_PRELOAD. Under $NFS_MOUNT, `statx` answers as an NFS client does: from attributes that it
// has cached, unless it is forced to ask the server. When it then finds that a folder has changed,
// it forgets what is beneath. The cache is the folder $NFS_ATTRIBUTES, so that processes share it.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

using Attributes = struct statx;

int ask_server(int directory, const char* path, int flags, unsigned mask, Attributes* found) {
  return reinterpret_cast<decltype(&ask_server)>(::dlsym(RTLD_NEXT, "statx"))(directory, path,
                                                                              flags, mask, found);
}

bool differ(const Attributes& a, const Attributes& b) {
  return a.stx_ino != b.stx_ino || a.stx_ctime.tv_sec != b.stx_ctime.tv_sec ||
         a.stx_ctime.tv_nsec != b.stx_ctime.tv_nsec;
}

void forget_beneath(const std::filesystem::path& entry) {
  for (const auto& other : std::filesystem::directory_iterator(entry.parent_path())) {
    if (other.path().native().find(entry.native() + '|') == 0) {
      std::filesystem::remove(other);
    }
  }
}

}  // namespace

// NOLINTBEGIN: this is the C library's name and signature, and no thread sets variables.
extern "C" int cached_statx(int directory, const char* path, int flags, unsigned mask,
                            Attributes* found) __asm__("statx");

int cached_statx(int directory, const char* path, int flags, unsigned mask, Attributes* found) {
  std::string name = path;
  if (name.find(std::getenv("NFS_MOUNT")) != 0) {
    return ask_server(directory, path, flags, mask, found);
  }
  std::replace(name.begin(), name.end(), '/', '|');
  const auto entry = std::filesystem::path(std::getenv("NFS_ATTRIBUTES")) / name;
  Attributes cached{};
  const bool is_cached =
      std::ifstream(entry).read(reinterpret_cast<char*>(&cached), sizeof cached).good();
  if (is_cached && (flags & AT_STATX_FORCE_SYNC) == 0) {
    *found = cached;
    return 0;
  }
  if (ask_server(directory, path, flags, mask, found) != 0) {
    return -1;
  }
  if (is_cached && differ(cached, *found)) {
    forget_beneath(entry);
  }
  std::ofstream(entry).write(reinterpret_cast<const char*>(found), sizeof *found);
  return 0;
}
// NOLINTEND
