#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "common/clock.h"
#include "services/host/metrics.h"

struct mg_context;

namespace stoker::host {

/// Serves /metrics, /-/healthy and /-/ready on threads of its own. Thread-safe.
class HttpEndpoint {
 public:
  /// `address` is HOST:PORT; port 0 takes a free one.
  static Result<std::unique_ptr<HttpEndpoint>> listen(const std::string& address,
                                                      const Metrics& metrics);
  ~HttpEndpoint();

  const std::string& metrics_url() const { return metrics_url_; }
  void set_ready(bool ready) { ready_ = ready; }
  /// A daemon that stops calling this is reported as stuck.
  void report_health(Status health);

 private:
  struct Page {
    int status;
    std::string body;
  };

  explicit HttpEndpoint(const Metrics& metrics) : metrics_(metrics) {}
  Page page(std::string_view path);

  const Metrics& metrics_;
  mg_context* server_ = nullptr;
  std::string metrics_url_;
  std::atomic<bool> ready_ = false;
  std::mutex mutex_;
  Status health_;
  Deadline stuck_at_ = Deadline::never();
};

}  // namespace stoker::host
