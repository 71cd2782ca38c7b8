#pragma once

#include <string>
#include <string_view>

#include "services/rpc/server.h"

/// What a daemon records for `stoker trace`. Thread-safe. While nobody traces, each call costs one
/// atomic load.
namespace stoker::trace {

/// Registers the handler of `DaemonTrace`.
void serve(rpc::Server& server);

/// Records the time that a request spent in this daemon, and in the client's threads that it came
/// through.
void record_request(const rpc::AnsweredRequest& answered);

/// Records a span of this thread's work, from now until it is destroyed. `name` is not copied, so
/// it must be a literal.
class Span {
 public:
  explicit Span(std::string_view name, rpc::RequestId request = {}, std::string_view detail = {});
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

 private:
  std::string_view name_;
  rpc::RequestId request_;
  std::string detail_;
  Instant begin_{};
};

}  // namespace stoker::trace
