#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "common/clock.h"
#include "services/host/metrics.h"

struct mg_context;

namespace stoker::host {

/// Serves /metrics, /-/healthy, /-/live and /-/ready on threads of its own. Thread-safe.
class HttpEndpoint {
 public:
  /// Whether /-/healthy says why the daemon is unhealthy, and /metrics names jobs and users.
  enum class Reasons : std::uint8_t { kWithheld, kShown };

  /// `address` is HOST:PORT; port 0 takes a free one.
  static Result<std::unique_ptr<HttpEndpoint>> listen(const std::string& address,
                                                      const Metrics& metrics, Reasons reasons);
  ~HttpEndpoint();

  const std::string& metrics_url() const { return metrics_url_; }
  void set_ready(bool ready) { ready_ = ready; }
  /// Sets what /-/healthy answers. A daemon that has not called this for 30 seconds is reported as
  /// stuck, which alone fails /-/live: a restart mends that, but not a full disk or a lost device.
  void report_health(Status health);

 private:
  struct Page {
    int status;
    std::string body;
  };

  HttpEndpoint(const Metrics& metrics, Reasons reasons) : metrics_(metrics), reasons_(reasons) {}
  Page page(std::string_view path);

  const Metrics& metrics_;
  const Reasons reasons_;
  mg_context* server_ = nullptr;
  std::string metrics_url_;
  std::atomic<bool> ready_ = false;
  std::mutex mutex_;
  Status health_;
  Deadline stuck_at_ = Deadline::never();
};

}  // namespace stoker::host
