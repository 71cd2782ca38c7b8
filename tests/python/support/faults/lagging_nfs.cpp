// For LD_PRELOAD. Under a pool's folder, nothing can be removed, and a file that has just been
// renamed is missing the first time that it is opened or linked.

#include <dlfcn.h>

#include <cerrno>
#include <cstring>
#include <string>

namespace {

std::string& just_renamed() {
  thread_local std::string path;
  return path;
}

bool is_pools(const char* path) { return std::strstr(path, "/compile/") != nullptr; }

template <class... Args>
int forward(int error, const char* name, Args... args) {
  if (error != 0) {
    errno = error;
    return -1;
  }
  return reinterpret_cast<int (*)(Args...)>(::dlsym(RTLD_NEXT, name))(args...);
}

int lag(const char* path) {
  if (just_renamed() != path) {
    return 0;
  }
  just_renamed().clear();
  return ENOENT;
}

}  // namespace

// NOLINTBEGIN: these are the C library's names and signatures.
extern "C" {
int lagging_rename(const char* from, const char* to) __asm__("rename");
int lagging_open(const char* path, int flags, int mode) __asm__("open");
int lagging_link(const char* from, const char* to) __asm__("link");
int busy_remove(const char* path) __asm__("remove");
int busy_unlinkat(int directory, const char* path, int flags) __asm__("unlinkat");

int lagging_rename(const char* from, const char* to) {
  just_renamed() = is_pools(to) ? to : "";
  return forward(0, "rename", from, to);
}
int lagging_open(const char* path, int flags, int mode) {
  return forward(lag(path), "open", path, flags, mode);
}
int lagging_link(const char* from, const char* to) { return forward(lag(from), "link", from, to); }
int busy_remove(const char* path) { return forward(is_pools(path) ? EBUSY : 0, "remove", path); }
int busy_unlinkat(int directory, const char* path, int flags) {
  return forward(std::strstr(path, "stoker-") == path ? EBUSY : 0, "unlinkat", directory, path,
                 flags);
}
}
// NOLINTEND
