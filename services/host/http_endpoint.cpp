#include "services/host/http_endpoint.h"

#include <civetweb.h>

#include <array>
#include <future>

#include "common/catching.h"

namespace stoker::host {
namespace {

constexpr Duration kStuckAfter = 30s;

}  // namespace

// prometheus-cpp's own exposer can serve nothing but metrics, so this uses the server beneath it.
Result<std::unique_ptr<HttpEndpoint>> HttpEndpoint::listen(const std::string& address,
                                                           const Metrics& metrics,
                                                           Reasons reasons) {
  const std::size_t colon = address.rfind(':');
  if (colon == std::string::npos || colon == 0) {
    return fail(Code::kInvalidArgument, R"(metrics_address "{}" is not HOST:PORT)", address);
  }
  std::unique_ptr<HttpEndpoint> endpoint(new HttpEndpoint(metrics, reasons));
  mg_callbacks callbacks{};
  callbacks.begin_request = [](mg_connection* connection) {
    int status = 503;
    // Nothing may be thrown through civetweb, which is written in C.
    run_or_report([&] {
      const mg_request_info& request = *mg_get_request_info(connection);
      const Page page = static_cast<HttpEndpoint*>(request.user_data)
                            ->page(request.local_uri != nullptr ? request.local_uri : "");
      status = page.status;
      const std::string response = fmt::format(
          "HTTP/1.1 {} {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
          "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
          status, mg_get_response_code_text(connection, status), page.body.size(), page.body);
      mg_write(connection, response.data(), response.size());
    });
    return status;
  };
  auto options = std::to_array<const char*>({"listening_ports", address.c_str(), "num_threads", "2",
                                             "request_timeout_ms", "5000", nullptr});
  endpoint->server_ = mg_start(&callbacks, endpoint.get(), options.data());
  mg_server_port port{};
  if (endpoint->server_ == nullptr || mg_get_server_ports(endpoint->server_, 1, &port) != 1) {
    return fail(Code::kUnavailable,
                "cannot serve metrics on {}: it is in use or not this host's; change "
                "metrics_address",
                address);
  }
  endpoint->metrics_url_ = fmt::format("http://{}:{}/metrics", address.substr(0, colon), port.port);
  return endpoint;
}

HttpEndpoint::~HttpEndpoint() {
  mg_server_port bound{};
  if (mg_get_server_ports(server_, 1, &bound) != 1) {
    mg_stop(server_);
    return;
  }
  // Left alone, civetweb takes up to two seconds to see that it should stop. A connection wakes it.
  const std::size_t start = metrics_url_.find("//") + 2;
  const std::string host = metrics_url_.substr(start, metrics_url_.rfind(':') - start);
  std::future<void> stopped;
  if (!catching([&] { stopped = std::async(std::launch::async, mg_stop, server_); })) {
    mg_stop(server_);
    return;
  }
  while (stopped.wait_for(2ms) == std::future_status::timeout) {
    if (mg_connection* knock = mg_connect_client(host.c_str(), bound.port, 0, nullptr, 0)) {
      mg_close_connection(knock);
    }
  }
}

void HttpEndpoint::report_health(Status health) {
  const std::scoped_lock lock(mutex_);
  health_ = std::move(health);
  stuck_at_ = Deadline::after(kStuckAfter);
}

HttpEndpoint::Page HttpEndpoint::page(std::string_view path) {
  if (path == "/metrics") {
    return {200,
            metrics_.render(reasons_ == Reasons::kShown ? JobNames::kShown : JobNames::kWithheld)};
  }
  if (path == "/-/ready") {
    return ready_ ? Page{200, "ready\n"} : Page{503, "starting or stopping\n"};
  }
  if (path == "/-/healthy" || path == "/-/live") {
    const std::scoped_lock lock(mutex_);
    if (stuck_at_.expired()) {
      return {503, "stuck\n"};
    }
    if (path == "/-/live") {
      return {200, "live\n"};
    }
    if (health_) {
      return {200, "healthy\n"};
    }
    return {503, reasons_ == Reasons::kShown ? health_.error().message + "\n"
                                             : "unhealthy; `stoker status` gives the reason\n"};
  }
  return {404, "try /metrics, /-/healthy, /-/live or /-/ready\n"};
}

}  // namespace stoker::host
