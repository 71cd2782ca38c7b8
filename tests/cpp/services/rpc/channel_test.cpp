#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/cpp/services/rpc/echo_server.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::testing {
namespace {

class ChannelTest : public ::testing::Test {
 protected:
  static auto send_held(rpc::Channel& to, Deadline deadline) {
    rpc::Request<Echo> request;
    request->setText("hold");
    return to.send<Echo>(request, deadline);
  }

  TempDir folder;
  // Longer than any socket's path may be.
  rpc::Endpoint endpoint{folder.write(std::string(150, 'd') + "/x", "").parent_path(), "echo"};
  std::optional<EchoServer> server{endpoint};
  rpc::Channel channel{{.endpoint = endpoint}};
};

TEST_F(ChannelTest, EveryThreadGetsItsOwnReplies) {
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([this, thread] {
      for (int i = 0; i < 100; ++i) {
        const std::string text = fmt::format("{} {}", thread, i);
        ASSERT_EQ(must(echo(channel, text)), text);
      }
    });
  }
}

TEST_F(ChannelTest, NoReplyIsLostToABurstPastZeroMqsHighWaterMark) {
  std::vector<std::future<Result<rpc::Reply<Echo>>>> replies;
  for (int i = 0; i < 4000; ++i) {
    rpc::Request<Echo> request;
    request->setText(std::to_string(i));
    replies.push_back(channel.send<Echo>(request, Deadline::after(60s)));
  }
  for (std::size_t i = 0; i < replies.size(); ++i) {
    ASSERT_EQ(rpc::view(must(replies[i].get())->getText()), std::to_string(i));
  }
}

TEST_F(ChannelTest, ACallPastTheLimitOfWaitingOnesIsRefusedAlone) {
  std::vector<std::future<Result<rpc::Reply<Echo>>>> waiting(4096);
  for (auto& call : waiting) {
    call = send_held(channel, Deadline::never());
  }
  EXPECT_TRUE(fails(echo(channel, "one more"), Code::kOverloaded, "4096 calls"));
  rpc::Channel other({.endpoint = endpoint});
  EXPECT_EQ(must(echo(other, "served")), "served");
}

TEST_F(ChannelTest, DescriptorsTravelBothWays) {
  Pipe pipe = must(make_pipe());
  rpc::Request<Echo> request;
  request.attach(std::move(pipe.write));
  auto returned = must(channel.call<Echo>(request, Deadline::after(60s))).take_descriptors();
  ASSERT_EQ(returned.size(), 1);
  must(write_all(returned[0].get(), bytes_of("through")));
  returned.clear();
  EXPECT_EQ(read_to_end(pipe.read), "through");
}

TEST_F(ChannelTest, AnUnansweredCallEndsAtItsDeadline) {
  EXPECT_TRUE(
      fails(send_held(channel, Deadline::after(20ms)).get(), Code::kTimeout, "stoker-echo"));
  EXPECT_EQ(must(echo(channel, "next")), "next");
}

TEST_F(ChannelTest, ADeadDaemonFailsCallsAndItsSuccessorIsFound) {
  auto waiting = send_held(channel, Deadline::never());
  ASSERT_TRUE(eventually([&] { return server->held == 1; }));
  const std::uint64_t first = channel.session();
  server.reset();
  EXPECT_TRUE(fails(waiting.get(), Code::kUnavailable));
  EXPECT_TRUE(fails(echo(channel, "nobody"), Code::kUnavailable, "not running"));

  server.emplace(endpoint);
  EXPECT_EQ(must(echo(channel, "again")), "again");
  EXPECT_NE(channel.session(), first);
}

TEST_F(ChannelTest, AStuckDaemonFailsEvenCallsWithNoDeadline) {
  std::promise<void> release;
  server->loop().post([stuck = release.get_future().share()] { stuck.wait(); });
  rpc::Channel impatient({.endpoint = endpoint, .silence_limit = 100ms});
  EXPECT_TRUE(
      fails(send_held(impatient, Deadline::never()).get(), Code::kTimeout, "has not answered"));
  release.set_value();
}

TEST_F(ChannelTest, ASlowCallToALiveDaemonOutlastsTheSilenceLimit) {
  rpc::Channel impatient({.endpoint = endpoint, .silence_limit = 1s});
  EXPECT_TRUE(fails(send_held(impatient, Deadline::after(2s)).get(), Code::kTimeout, "within"));
}

TEST_F(ChannelTest, ClosingCancelsCallsAndEndsTheSession) {
  std::optional<rpc::Channel> brief(rpc::ChannelOptions{.endpoint = endpoint});
  auto waiting = send_held(*brief, Deadline::never());
  ASSERT_TRUE(eventually([&] { return server->held == 1; }));
  brief.reset();
  EXPECT_TRUE(fails(waiting.get(), Code::kCancelled));
  EXPECT_TRUE(eventually([&] { return server->last_ended == ::getpid(); }));
}

TEST_F(ChannelTest, AWaitCanBeInterrupted) {
  const rpc::InterruptScope scope([] { return true; });
  EXPECT_TRUE(fails(rpc::await(send_held(channel, Deadline::never())), Code::kCancelled));
}

// Sanitizers cannot follow a child that starts threads after a threaded parent's fork.
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
TEST_F(ChannelTest, AForkedChildHasItsOwnSessionWhichEndsWithIt) {
  must(echo(channel, "parent"));
  const std::uint64_t session = channel.session();
  Pipe keep_grandchild = must(make_pipe());
  const pid_t child = ::fork();
  if (child == 0) {
    const bool served = echo(channel, "child") && channel.session() != session;
    if (::fork() == 0) {
      // Holds the child's sockets open after the child has gone.
      keep_grandchild.write.reset();
      wait_readable(keep_grandchild.read.get(), Deadline::after(60s));
    }
    ::_exit(served ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(eventually([&] { return server->last_ended == child; }));
  EXPECT_EQ(must(echo(channel, "parent")), "parent");
  EXPECT_EQ(channel.session(), session);
}
#endif

}  // namespace
}  // namespace stoker::testing
