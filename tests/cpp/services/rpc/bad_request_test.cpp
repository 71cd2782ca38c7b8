#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <random>

#include "services/rpc/frame_socket.h"
#include "services/rpc/side_socket.h"
#include "services/schema/rpc.capnp.h"
#include "tests/cpp/services/rpc/echo_server.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::testing {
namespace {

template <class Root>
std::string serialized(rpc::Outgoing<Root>& message) {
  return rpc::to_frame(must(message.pack())).to_string();
}

/// Sends frames that the client library never would.
class BadRequestTest : public ::testing::Test {
 protected:
  BadRequestTest() {
    socket.set(zmq::sockopt::routing_id, rpc::routing_name(1));
    socket.set(zmq::sockopt::rcvtimeo, 60'000);
    socket.set(zmq::sockopt::linger, 0);
    socket.connect(paths.rpc_address());
  }

  void TearDown() override {
    rpc::Channel channel({.endpoint = endpoint});
    EXPECT_EQ(must(echo(channel, "still serving")), "still serving");
  }

  static std::string header(std::uint16_t version = schema::PROTOCOL_VERSION,
                            std::uint64_t method = capnp::typeId<Echo>(),
                            std::uint16_t descriptors = 0) {
    rpc::Outgoing<schema::RequestHeader> message;
    message->setVersion(version);
    message->setId(7);
    message->setMethod(method);
    message->setDescriptors(descriptors);
    return serialized(message);
  }

  static std::string body(std::string_view text = "1234567") {
    rpc::Request<Echo> message;
    message->setText(std::string(text));
    return serialized(message);
  }

  Status exchange(const std::vector<std::string>& frames) {
    send(frames);
    return receive();
  }

  void send(const std::vector<std::string>& frames) {
    for (const std::string& frame : frames) {
      socket.send(zmq::buffer(frame),
                  &frame == &frames.back() ? zmq::send_flags::none : zmq::send_flags::sndmore);
    }
  }

  Status receive() {
    zmq::message_t head;
    zmq::message_t rest;
    if (!socket.recv(head) || !socket.recv(rest)) {
      throw std::runtime_error("no reply");
    }
    const auto reply = must(rpc::parse_frame<schema::ReplyHeader>(std::move(head)));
    return reply->getErrorCode() == 0
               ? Status()
               : Error{static_cast<Code>(reply->getErrorCode()), reply->getErrorMessage()};
  }

  TempDir folder;
  rpc::Endpoint endpoint{folder.path(), "echo"};
  EchoServer server{endpoint};
  rpc::SocketPaths paths = must(rpc::SocketPaths::open(endpoint));
  std::optional<rpc::SideSocket> side = must(rpc::SideSocket::connect(paths.side_path(), 1));
  zmq::context_t context;
  zmq::socket_t socket{context, zmq::socket_type::dealer};
};

TEST_F(BadRequestTest, MalformedFramesGetInvalidArgument) {
  must(exchange({header(), body()}));
  std::string unterminated = body();
  unterminated.back() = '8';
  const std::vector<std::vector<std::string>> requests{
      {""},
      {"GET / HTTP/1.1\r\n", body()},
      {header()},
      {header(), ""},
      {header(), "odd"},
      {header(), body().substr(0, body().size() - 8)},
      {header(), unterminated},
      {header(), body(), "", "", "", "", "", "", "", "", "", ""},
      {header(schema::PROTOCOL_VERSION, capnp::typeId<Echo>(), 2), body()},
  };
  for (const auto& frames : requests) {
    EXPECT_TRUE(fails(exchange(frames), Code::kInvalidArgument)) << &frames - requests.data();
  }
}

TEST_F(BadRequestTest, EveryMutationOfARequestIsAnswered) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  for (int i = 0; i < 2000; ++i) {
    std::vector frames{header(), body()};
    std::string& victim = frames[random() % 2];
    victim[random() % victim.size()] = static_cast<char>(random());
    refused += exchange(frames) ? 0 : 1;
  }
  EXPECT_GT(refused, 500);
}

TEST_F(BadRequestTest, AnOversizedBodyIsRefusedByBothEnds) {
  const std::string huge(rpc::kMaxBodySize.count + 8, 'x');
  EXPECT_TRUE(fails(exchange({header(), huge}), Code::kInvalidArgument, "limit of 64 MiB"));
  rpc::Channel channel({.endpoint = endpoint});
  EXPECT_TRUE(fails(echo(channel, huge), Code::kInvalidArgument, "limit of 64 MiB"));
}

TEST_F(BadRequestTest, AClientThatLeavesItsRepliesUnreadIsRefusedUntilItReadsThem) {
  side.emplace(must(rpc::SideSocket::connect(paths.side_path(), 2)));
  socket = zmq::socket_t(context, zmq::socket_type::dealer);
  socket.set(zmq::sockopt::routing_id, rpc::routing_name(2));
  socket.set(zmq::sockopt::rcvtimeo, 60'000);
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::rcvhwm, 1);
  socket.connect(paths.rpc_address());
  const auto answered = std::make_shared<std::atomic<int>>();
  std::promise<void> observing;
  server.loop().post([&] {
    server.server().observe([answered](const rpc::AnsweredRequest&) { ++*answered; });
    observing.set_value();
  });
  observing.get_future().wait();

  constexpr int kRequests = 38;
  const std::vector<std::string> request{header(), body(std::string(mebibytes(16).count, 'x'))};
  for (int sent = 1; sent <= kRequests; ++sent) {
    send(request);
    ASSERT_TRUE(eventually([&] { return *answered == sent; }));
  }
  int served = 0;
  for (int i = 0; i < kRequests; ++i) {
    const Status reply = receive();
    served += reply ? 1 : 0;
    EXPECT_TRUE(reply || fails(reply, Code::kOverloaded, "512 MiB of replies unread"));
  }
  EXPECT_GE(served, 32);
  EXPECT_LT(served, kRequests);
  must(exchange(request));
}

TEST_F(BadRequestTest, ANewerVersionOrMethodIsUnsupported) {
  EXPECT_TRUE(fails(exchange({header(99), body()}), Code::kUnsupported, "protocol 99"));
  EXPECT_TRUE(fails(exchange({header(schema::PROTOCOL_VERSION, 0xbeef), body()}),
                    Code::kUnsupported, "0xbeef"));
}

TEST_F(BadRequestTest, ARequestAfterItsSessionIsRefused) {
  side.reset();
  ASSERT_TRUE(eventually([&] { return server.last_ended != 0; }));
  EXPECT_TRUE(fails(exchange({header(), body()}), Code::kUnavailable, "no session"));
}

TEST_F(BadRequestTest, AnotherUserIsRefusedEvenIfTheSocketsAreOpenToAll) {
  if (::geteuid() != 0) {
    GTEST_SKIP() << "only root can act as another user";
  }
  side.reset();
  ASSERT_TRUE(eventually([&] { return server.last_ended != 0; }));
  std::filesystem::permissions(paths.side_path(), std::filesystem::perms::all);
  std::filesystem::permissions(folder.path(), std::filesystem::perms::all);
  // The raw call changes this thread alone, and leaves the server's as they are.
  std::jthread([&] {
    ASSERT_EQ(::syscall(SYS_setresuid, -1, 65534, -1), 0);
    side.emplace(must(rpc::SideSocket::connect(folder.path() / "echo.side", 1)));
  }).join();
  EXPECT_TRUE(fails(exchange({header(), body()}), Code::kPermissionDenied, "not uid 65534"));
}

}  // namespace
}  // namespace stoker::testing
