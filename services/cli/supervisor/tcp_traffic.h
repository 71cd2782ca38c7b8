#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

namespace stoker::cli {

/// Counts what processes send and receive over TCP, which /proc/PID/io leaves out.
class TcpTraffic {
 public:
  /// Reads the counts of every connection on this host, but for those to or from `ignored_port`.
  void sample(int ignored_port);
  /// Returns the bytes that the process's connections carried between the last two samples.
  std::uint64_t bytes_of(pid_t pid) const;

 private:
  /// These map each socket's inode to its count.
  std::map<std::uint64_t, std::uint64_t> before_;
  std::map<std::uint64_t, std::uint64_t> now_;
};

}  // namespace stoker::cli
