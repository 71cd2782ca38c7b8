#pragma once

#include <map>
#include <string>
#include <vector>

#include "services/schema/daemon.capnp.h"

namespace stoker::cli {

/// The spans of all the daemons, and of their clients. Not thread-safe.
class Timeline {
 public:
  void add(schema::DaemonTrace::Reply::Reader recorded);

  std::size_t size() const { return spans_.size(); }
  std::uint64_t dropped() const { return dropped_; }
  /// Returns the spans in the Trace Event Format, which Perfetto reads. Arrows join the spans of
  /// each request.
  std::string to_json();

 private:
  struct Span {
    std::string name;
    std::string detail;
    int pid;
    int thread;
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t request;
  };

  std::vector<Span> spans_;
  std::map<int, std::string> processes_;
  std::uint64_t dropped_ = 0;
};

}  // namespace stoker::cli
