#pragma once

#include <atomic>
#include <thread>

#include "services/rpc/channel.h"
#include "services/rpc/server.h"
#include "tests/cpp/services/rpc/echo.capnp.h"
#include "tests/cpp/support/expect.h"

namespace stoker::testing {

/// A real server on a thread, which returns each request's text and descriptors.
class EchoServer {
 public:
  explicit EchoServer(
      const rpc::Endpoint& endpoint,
      const std::function<void(rpc::Server&)>& prepare = [](rpc::Server&) {}) {
    server_.handle<Echo>([this](const rpc::Call<Echo>& call) {
      if (rpc::view(call.request().getText()) == "hold") {
        held_calls_.push_back(call);
        ++held;
        return;
      }
      rpc::Call<Echo>::Reply reply;
      reply->setText(call.request().getText());
      for (Fd& descriptor : call.take_descriptors()) {
        reply.attach(std::move(descriptor));
      }
      call.reply(std::move(reply));
    });
    server_.on_session_end(
        [this](const rpc::Peer& peer) { last_ended = peer.remote() ? -1 : peer.pid; });
    prepare(server_);
    must(server_.listen(endpoint));
    thread_ = std::jthread([this] { loop_->run(); });
  }
  ~EchoServer() { loop_->stop(); }

  rpc::Server& server() { return server_; }
  EventLoop& loop() { return *loop_; }

  std::atomic<int> held = 0;
  std::atomic<pid_t> last_ended = 0;

 private:
  std::vector<rpc::Call<Echo>> held_calls_;
  std::unique_ptr<EventLoop> loop_ = must(EventLoop::create());
  rpc::Server server_{*loop_};
  std::jthread thread_;
};

inline Result<std::string> echo(rpc::Channel& channel, const std::string& text) {
  rpc::Request<Echo> request;
  request->setText(text);
  STOKER_ASSIGN(const auto reply, channel.call<Echo>(request, Deadline::after(60s)));
  return std::string(rpc::view(reply->getText()));
}

}  // namespace stoker::testing
