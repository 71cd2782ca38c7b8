#include "device_agent/executor/confinement.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <vector>

#include "common/fd.h"

namespace stoker::agent {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#else
constexpr uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif

// clang-format off
constexpr auto kAlwaysAllowed = std::to_array<uint32_t>({
    SYS_read, SYS_pread64, SYS_write, SYS_writev, SYS_lseek, SYS_close, SYS_recvmsg, SYS_ppoll,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_readlinkat, SYS_faccessat, SYS_getcwd,
    SYS_brk, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_mbind, SYS_get_mempolicy, SYS_membarrier,
    SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_getcpu,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday,
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getrusage, SYS_getrandom, SYS_uname,
    SYS_sysinfo, SYS_exit, SYS_exit_group, SYS_madvise,
#if defined(__x86_64__)
    SYS_arch_prctl, SYS_access, SYS_readlink, SYS_poll, SYS_pause, SYS_time,
#endif
#if defined(__SANITIZE_ADDRESS__)
    SYS_pipe, SYS_pipe2,  // UBSan finds out through a pipe whether memory can be read.
#endif
});
// clang-format on

constexpr uint32_t kAll = ~0U;

/// A seccomp program in which the first rule that matches a system call decides it.
class Filter {
 public:
  static constexpr uint32_t kAllow = SECCOMP_RET_ALLOW;
  static constexpr uint32_t kDeny = SECCOMP_RET_ERRNO | EPERM;

  Filter() {
    load(offsetof(seccomp_data, arch));
    skip_unless(kArchitecture, 1);
    program_.push_back(BPF_STMT(BPF_JMP | BPF_JA, 1));
    answer(SECCOMP_RET_KILL_PROCESS);
  }

  void rule(uint32_t call, uint32_t verdict) {
    load(offsetof(seccomp_data, nr));
    skip_unless(call, 1);
    answer(verdict);
  }

  /// Matches if the bits of `mask` in the argument are those of `value`.
  void rule(uint32_t call, uint32_t argument, uint32_t mask, uint32_t value, uint32_t verdict) {
    load(offsetof(seccomp_data, nr));
    skip_unless(call, 4);
    load(offsetof(seccomp_data, args) + argument * sizeof(uint64_t));
    program_.push_back(BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask));
    skip_unless(value, 1);
    answer(verdict);
  }

  /// Puts it on every thread. `otherwise` decides the calls that no rule matches.
  Status install(uint32_t otherwise) {
    answer(otherwise);
    const sock_fprog program{static_cast<unsigned short>(program_.size()), program_.data()};
    return ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) == 0
               ? Status()
               : fail_errno("cannot filter the executor's system calls");
  }

 private:
  void load(std::size_t offset) {
    program_.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<uint32_t>(offset)));
  }
  void skip_unless(uint32_t value, uint8_t instructions) {
    program_.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, instructions));
  }
  void answer(uint32_t verdict) { program_.push_back(BPF_STMT(BPF_RET | BPF_K, verdict)); }

  std::vector<sock_filter> program_;
};

Status filter_system_calls() {
  Filter filter;
  for (const uint32_t call : kAlwaysAllowed) {
    filter.rule(call, Filter::kAllow);
  }
  // A filter cannot see clone3's flags. On ENOSYS the C library uses clone.
  filter.rule(SYS_clone3, SECCOMP_RET_ERRNO | ENOSYS);
  filter.rule(SYS_clone, 0, CLONE_THREAD, CLONE_THREAD, Filter::kAllow);
  filter.rule(SYS_openat, 2, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY, Filter::kAllow);
  filter.rule(SYS_fcntl, 1, kAll, F_DUPFD_CLOEXEC, Filter::kAllow);
  filter.rule(SYS_fcntl, 1, kAll, F_GET_SEALS, Filter::kAllow);
  filter.rule(SYS_kill, 0, kAll, static_cast<uint32_t>(::getpid()), Filter::kAllow);
  filter.rule(SYS_tgkill, 0, kAll, static_cast<uint32_t>(::getpid()), Filter::kAllow);
  filter.rule(SYS_sched_setaffinity, 0, kAll, 0, Filter::kAllow);
  // These two kinds of mapping would escape the memory limit.
  constexpr uint32_t kSharedAnonymous = MAP_SHARED | MAP_ANONYMOUS;
  filter.rule(SYS_mmap, 3, kSharedAnonymous, kSharedAnonymous, Filter::kDeny);
  filter.rule(SYS_mmap, 3, MAP_GROWSDOWN, 0, Filter::kAllow);
  return filter.install(Filter::kDeny);
}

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
  return filter_system_calls();
}

Status confine_driver(Bytes memory) {
  STOKER_TRY(limit_memory(memory));
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) {
    return fail_errno("cannot drop the executor's privileges");
  }
  Filter filter;
  filter.rule(SYS_socket, 0, kAll, AF_INET, Filter::kDeny);
  filter.rule(SYS_socket, 0, kAll, AF_INET6, Filter::kDeny);
  filter.rule(SYS_kill, 0, kAll, static_cast<uint32_t>(::getpid()), Filter::kAllow);
  filter.rule(SYS_tgkill, 0, kAll, static_cast<uint32_t>(::getpid()), Filter::kAllow);
  for (const uint32_t call :
       {SYS_execve, SYS_execveat, SYS_kill, SYS_tgkill, SYS_tkill, SYS_pidfd_send_signal,
        SYS_pidfd_getfd, SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev}) {
    filter.rule(call, Filter::kDeny);
  }
  return filter.install(Filter::kAllow);
}

}  // namespace stoker::agent
