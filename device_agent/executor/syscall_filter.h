#pragma once

#include "common/result.h"

/// The executor's seccomp filters. Each applies to every thread of the process for the rest of its
/// life. A refused system call fails with EPERM, and one made through the 32-bit i386 ABI kills the
/// process.
namespace stoker::agent {

/// For a CPU executor. Allows only what is needed to compute, allocate memory, start threads and
/// load libraries.
Status allow_only_computing_syscalls();

/// For an executor that holds a device's driver. Allows everything except starting a program,
/// opening an IP socket, and signalling or inspecting another process.
Status refuse_escaping_syscalls();

}  // namespace stoker::agent
