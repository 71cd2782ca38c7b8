#include "device_agent/executor/syscall_filter.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>

namespace stoker::agent {
namespace {

constexpr long kX32 = 0x40000000;
constexpr long kUpperHalf = 1L << 32;

/// Makes one system call in a child process behind a filter. Returns 0 if the call succeeded, its
/// errno if it failed, or the negated signal that ended the child.
int outcome_behind(const std::function<Status()>& filter, const std::function<long()>& call) {
  const pid_t child = ::fork();
  if (child == 0) {
    const bool filtered = filter().ok();
    // A sanitizer's `_exit` makes system calls of its own, which the filter may refuse.
    ::syscall(SYS_exit_group, !filtered ? 255 : call() < 0 ? errno : 0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

long getpid_as_i386() {
  long result = 20;
  asm volatile("int $0x80" : "+a"(result) : : "r8", "r9", "r10", "r11", "memory");
  return result;
}

TEST(SyscallFilter, ACpuExecutorCanOnlyCompute) {
  const auto outcome = [](auto... arguments) {
    return outcome_behind(allow_only_computing_syscalls, [=] { return ::syscall(arguments...); });
  };
  EXPECT_EQ(outcome(SYS_openat, AT_FDCWD, "/dev/null", O_RDONLY), 0);
  EXPECT_EQ(outcome(SYS_openat, AT_FDCWD, "/dev/null", O_RDWR), EPERM);
  EXPECT_EQ(outcome(SYS_socket, AF_UNIX, SOCK_STREAM, 0), EPERM);
  EXPECT_EQ(outcome(SYS_kill, ::getpid(), 0), EPERM);
  EXPECT_EQ(outcome(SYS_clone3, nullptr, 0L), ENOSYS);
  EXPECT_EQ(outcome(SYS_getpid | kX32), EPERM);
  const auto mapping = [&](int flags) {
    return outcome(SYS_mmap, nullptr, 4096L, PROT_READ, flags | MAP_ANONYMOUS, -1, 0L);
  };
  EXPECT_EQ(mapping(MAP_PRIVATE), 0);
  EXPECT_EQ(mapping(MAP_SHARED), EPERM);
  EXPECT_EQ(mapping(MAP_PRIVATE | MAP_GROWSDOWN), EPERM);
}

TEST(SyscallFilter, AnExecutorWithADriverCannotReachOutInAnyAbi) {
  const auto outcome = [](auto... arguments) {
    return outcome_behind(refuse_escaping_syscalls, [=] { return ::syscall(arguments...); });
  };
  EXPECT_EQ(outcome(SYS_socket, AF_UNIX, SOCK_STREAM, 0), 0);
  EXPECT_EQ(outcome(SYS_execve, "/bin/true", nullptr, nullptr), EPERM);
  for (const long abi : {0L, kX32}) {
    for (const long ignored_bits : {0L, kUpperHalf}) {
      EXPECT_EQ(outcome(SYS_socket | abi, AF_INET | ignored_bits, SOCK_STREAM, 0), EPERM);
      EXPECT_EQ(outcome(SYS_socket | abi, AF_INET6 | ignored_bits, SOCK_STREAM, 0), EPERM);
      EXPECT_EQ(outcome(SYS_kill | abi, ::getpid() | ignored_bits, 0), EPERM);
    }
  }
}

TEST(SyscallFilter, AnExecutorCanSignalItself) {
  for (const auto filter : {allow_only_computing_syscalls, refuse_escaping_syscalls}) {
    EXPECT_EQ(outcome_behind(filter, [] { return ::kill(::getpid(), 0); }), 0);
    EXPECT_EQ(outcome_behind(filter, [] { return ::tgkill(::getpid(), ::gettid(), 0); }), 0);
  }
}

TEST(SyscallFilter, AnI386CallKillsTheExecutor) {
  if (outcome_behind([] { return Status(); }, getpid_as_i386) != 0) {
    GTEST_SKIP() << "this kernel has no i386 ABI";
  }
  for (const auto filter : {allow_only_computing_syscalls, refuse_escaping_syscalls}) {
    EXPECT_EQ(outcome_behind(filter, getpid_as_i386), -SIGSYS);
  }
}

}  // namespace
}  // namespace stoker::agent
