#include "device_agent/executor/confinement.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "common/fd.h"
#include "device_agent/executor/syscall_filter.h"

namespace stoker::agent {
namespace {

/// Limits what the process can read, if Linux has Landlock. Without it, this does nothing.
Status restrict_files(std::span<const Path> readable) {
  constexpr uint64_t kRead = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR;
  landlock_ruleset_attr handled{};
  handled.handled_access_fs = kRead;
  const Fd rules(
      static_cast<int>(::syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0)));
  if (!rules) {
    return {};
  }
  const auto allow = [&](const char* path, uint64_t access) {
    if (const Fd place(::open(path, O_PATH | O_CLOEXEC)); place) {
      const landlock_path_beneath_attr rule{access, place.get()};
      ::syscall(SYS_landlock_add_rule, rules.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
    }
  };
  for (const char* folder :
       {"/usr", "/lib", "/lib64", "/opt", "/sys/devices/system", "/proc/self"}) {
    allow(folder, kRead);
  }
  for (const char* file : {"/etc/ld.so.cache", "/proc/cpuinfo", "/dev/urandom"}) {
    allow(file, LANDLOCK_ACCESS_FS_READ_FILE);
  }
  for (const Path& place : readable) {
    allow(place.c_str(), LANDLOCK_ACCESS_FS_READ_FILE);
  }
  return ::syscall(SYS_landlock_restrict_self, rules.get(), 0) == 0
             ? Status()
             : fail_errno("cannot restrict the executor's files");
}

Status limit_memory(Bytes memory) {
  // The limit is added to the data that is mapped already, which under a sanitizer is terabytes.
  // That size, in pages, is the sixth field.
  std::ifstream sizes("/proc/self/statm");
  uint64_t data_pages = 0;
  for (int field = 0; field < 6; ++field) {
    sizes >> data_pages;
  }
  rlimit limit{};
  ::getrlimit(RLIMIT_DATA, &limit);
  limit.rlim_cur = limit.rlim_max =
      std::min<rlim_t>(limit.rlim_max, data_pages * ::getpagesize() + memory.count);
  return ::setrlimit(RLIMIT_DATA, &limit) == 0 ? Status()
                                               : fail_errno("cannot limit the executor's memory");
}

}  // namespace

Status confine(Bytes memory, std::span<const Path> readable) {
  STOKER_TRY(limit_memory(memory));
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  if (::syscall(SYS_capset, &header, none.data()) != 0 ||
      ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) {
    return fail_errno("cannot drop the executor's privileges");
  }
  STOKER_TRY(restrict_files(readable));
  return allow_only_computing_syscalls();
}

Status confine_driver(Bytes memory) {
  STOKER_TRY(limit_memory(memory));
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) {
    return fail_errno("cannot drop the executor's privileges");
  }
  return refuse_escaping_syscalls();
}

}  // namespace stoker::agent
