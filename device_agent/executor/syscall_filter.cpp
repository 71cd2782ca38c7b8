#include "device_agent/executor/syscall_filter.h"

#include <fcntl.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>

namespace stoker::agent {
namespace {

// clang-format off
constexpr auto kComputingSyscalls = std::to_array<int>({
    SYS_read, SYS_pread64, SYS_write, SYS_writev, SYS_lseek, SYS_close, SYS_recvmsg, SYS_ppoll,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_readlinkat, SYS_faccessat, SYS_getcwd,
    SYS_brk, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_mbind, SYS_get_mempolicy, SYS_membarrier,
    SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_getcpu,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday,
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getrusage, SYS_getrandom, SYS_uname,
    SYS_sysinfo, SYS_exit, SYS_exit_group, SYS_madvise,
    SYS_arch_prctl, SYS_access, SYS_readlink, SYS_poll, SYS_pause, SYS_time, SYS_stat, SYS_lstat,
#if defined(__SANITIZE_ADDRESS__)
    SYS_pipe, SYS_pipe2,  // UBSan writes to a pipe to find out whether memory can be read.
#endif
});
// clang-format on

constexpr uint32_t kRefuse = SCMP_ACT_ERRNO(EPERM);

using Filter = std::unique_ptr<void, decltype(&::seccomp_release)>;

/// Converts a result of libseccomp, which is 0 or a negated errno.
Status seccomp_status(int result) {
  return result == 0 ? Status()
                     : system_error(-result, "cannot filter the executor's system calls");
}

/// Makes an empty filter, in which `otherwise` decides the calls that no rule matches.
Result<Filter> make_filter(uint32_t otherwise) {
  Filter filter(::seccomp_init(otherwise), ::seccomp_release);
  STOKER_TRY(seccomp_status(filter ? 0 : -ENOMEM));
  STOKER_TRY(seccomp_status(
      ::seccomp_attr_set(filter.get(), SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS)));
  // A driver may have started threads already, and the filter must reach those too.
  STOKER_TRY(seccomp_status(::seccomp_attr_set(filter.get(), SCMP_FLTATR_CTL_TSYNC, 1)));
  // Without this, every error from the kernel would be reported as ECANCELED.
  STOKER_TRY(seccomp_status(::seccomp_attr_set(filter.get(), SCMP_FLTATR_API_SYSRAWRC, 1)));
  return filter;
}

/// Adds a rule that applies if all the `conditions` hold.
Status add_rule(const Filter& filter, uint32_t action, int call,
                std::initializer_list<scmp_arg_cmp> conditions = {}) {
  return seccomp_status(::seccomp_rule_add_array(
      filter.get(), action, call, static_cast<unsigned>(conditions.size()), conditions.begin()));
}

/// The condition that the bits of `mask` in an argument are those of `value`.
scmp_arg_cmp has_bits(unsigned argument, uint32_t mask, uint32_t value) {
  return {argument, SCMP_CMP_MASKED_EQ, mask, value};
}

/// The condition that an `int` argument equals `value`. The kernel ignores the upper half of its
/// register, so the filter must too, or setting a bit there would get a call past a rule.
scmp_arg_cmp int_equals(unsigned argument, int value) {
  return has_bits(argument, ~0U, static_cast<uint32_t>(value));
}

}  // namespace

Status allow_only_computing_syscalls() {
  STOKER_ASSIGN(const Filter filter, make_filter(kRefuse));
  const auto allow = [&](int call, std::initializer_list<scmp_arg_cmp> conditions) {
    return add_rule(filter, SCMP_ACT_ALLOW, call, conditions);
  };
  for (const int call : kComputingSyscalls) {
    STOKER_TRY(allow(call, {}));
  }
  // Threads are allowed and processes are not. clone3 keeps its flags in memory, which a filter
  // cannot read, so it is reported as missing, and the C library then falls back to clone.
  STOKER_TRY(add_rule(filter, SCMP_ACT_ERRNO(ENOSYS), SYS_clone3));
  STOKER_TRY(allow(SYS_clone, {has_bits(0, CLONE_THREAD, CLONE_THREAD)}));
  STOKER_TRY(allow(SYS_openat, {has_bits(2, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY)}));
  STOKER_TRY(allow(SYS_fcntl, {int_equals(1, F_DUPFD_CLOEXEC)}));
  STOKER_TRY(allow(SYS_fcntl, {int_equals(1, F_GET_SEALS)}));
  STOKER_TRY(allow(SYS_kill, {int_equals(0, ::getpid())}));
  STOKER_TRY(allow(SYS_tgkill, {int_equals(0, ::getpid())}));
  STOKER_TRY(allow(SYS_sched_setaffinity, {int_equals(0, 0)}));
  // RLIMIT_DATA does not count a mapping that grows down, or one that is both shared and anonymous,
  // so either would escape the memory limit. These two rules allow every other kind.
  STOKER_TRY(allow(SYS_mmap, {has_bits(3, MAP_GROWSDOWN | MAP_SHARED, 0)}));
  STOKER_TRY(allow(SYS_mmap, {has_bits(3, MAP_GROWSDOWN | MAP_ANONYMOUS, 0)}));
  // A rule covers only the ABIs that were added before it, so this refuses every x32 call.
  STOKER_TRY(seccomp_status(::seccomp_arch_add(filter.get(), SCMP_ARCH_X32)));
  return seccomp_status(::seccomp_load(filter.get()));
}

Status refuse_escaping_syscalls() {
  STOKER_ASSIGN(const Filter filter, make_filter(SCMP_ACT_ALLOW));
  // The x32 ABI has its own numbers for the same calls. Adding it first gives it the same rules.
  STOKER_TRY(seccomp_status(::seccomp_arch_add(filter.get(), SCMP_ARCH_X32)));
  for (const int call :
       {SYS_execve, SYS_execveat, SYS_tkill, SYS_pidfd_send_signal, SYS_pidfd_getfd, SYS_ptrace,
        SYS_process_vm_readv, SYS_process_vm_writev}) {
    STOKER_TRY(add_rule(filter, kRefuse, call));
  }
  for (const int family : {AF_INET, AF_INET6}) {
    STOKER_TRY(add_rule(filter, kRefuse, SYS_socket, {int_equals(0, family)}));
  }
  // The process may signal only itself. libseccomp has no masked "not equal" to pair with
  // `int_equals`, so there is one rule for each bit in which the target could differ.
  const auto self = static_cast<uint32_t>(::getpid());
  for (const int call : {SYS_kill, SYS_tgkill}) {
    for (uint32_t bit = 1; bit != 0; bit <<= 1U) {
      STOKER_TRY(add_rule(filter, kRefuse, call, {has_bits(0, bit, ~self & bit)}));
    }
  }
  return seccomp_status(::seccomp_load(filter.get()));
}

}  // namespace stoker::agent
