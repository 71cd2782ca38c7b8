#include "services/stack/connect.h"
#include "services/stack/keys.h"
#include "tests/cpp/services/rpc/echo_server.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::testing {
namespace {

using rpc::Right;

/// A server and a client with different keys, over loopback TCP.
class RemoteTest : public ::testing::Test {
 protected:
  void start(std::vector<Right> rights, std::optional<Right> needed = Right::kRun) {
    server.emplace(rpc::Endpoint{there.path(), "echo"}, [&](rpc::Server& prepared) {
      if (needed) {
        prepared.expose<Echo>(*needed);
      }
      if (!rights.empty()) {
        prepared.allow({{client_key.public_key, {"node7", rights}}});
      }
      address = must(prepared.listen_tcp(address, server_key));
    });
  }

  rpc::ChannelOptions to(const std::string& key) const {
    return must(channel_options({.home = here.path()}, Daemon::kAgent, key + "@" + address));
  }

  auto send_held(rpc::Channel& channel) {
    rpc::Request<Echo> request;
    request->setText("hold");
    auto waiting = channel.send<Echo>(request, Deadline::after(60s));
    EXPECT_TRUE(eventually([&] { return server->held == 1; }));
    return waiting;
  }

  TempDir here;
  TempDir there;
  rpc::Identity client_key = must(identity_of(must(Home::find(here.path()))));
  rpc::Identity server_key = must(identity_of(must(Home::find(there.path()))));
  std::string address = "127.0.0.1:0";
  std::optional<EchoServer> server;
};

TEST_F(RemoteTest, AListedKeyIsServedAndItsSessionEndsWithIt) {
  start({Right::kRun});
  {
    rpc::Channel channel(to(server_key.public_key));
    const std::string large(mebibytes(3).count, 'x');
    EXPECT_TRUE(must(echo(channel, large)) == large);
  }
  EXPECT_TRUE(eventually([&] { return server->last_ended == -1; }));
}

TEST_F(RemoteTest, AnUnlistedKeyGetsNothing) {
  start({});
  rpc::Channel channel(to(server_key.public_key));
  EXPECT_TRUE(fails(echo(channel, "hi"), Code::kPermissionDenied, client_key.public_key));
}

TEST_F(RemoteTest, AServerWithAnotherKeyIsNotTrusted) {
  start({Right::kRun});
  rpc::Channel channel(to(client_key.public_key));
  EXPECT_TRUE(fails(echo(channel, "hi"), Code::kUnavailable));
}

TEST_F(RemoteTest, AKeyHasOnlyItsRights) {
  start({Right::kWrite, Right::kBuild});
  rpc::Channel channel(to(server_key.public_key));
  EXPECT_TRUE(fails(echo(channel, "hi"), Code::kPermissionDenied, "node7 may not run"));
}

TEST_F(RemoteTest, AMethodIsLocalUnlessExposed) {
  start({Right::kRun}, std::nullopt);
  rpc::Channel channel(to(server_key.public_key));
  EXPECT_TRUE(fails(echo(channel, "hi"), Code::kPermissionDenied, "own host"));
}

TEST_F(RemoteTest, RevokingEndsAnOpenSession) {
  start({Right::kRun});
  rpc::Channel channel(to(server_key.public_key));
  auto waiting = send_held(channel);
  server->loop().post([&served = server->server()] { served.allow({}); });
  EXPECT_TRUE(fails(waiting.get(), Code::kUnavailable, "rights"));
  EXPECT_TRUE(fails(echo(channel, "hi"), Code::kPermissionDenied));
}

TEST_F(RemoteTest, ADeadDaemonFailsCallsAndItsSuccessorIsFound) {
  start({Right::kRun});
  rpc::Channel channel(to(server_key.public_key));
  auto waiting = send_held(channel);
  server.reset();
  EXPECT_TRUE(fails(waiting.get(), Code::kUnavailable));
  EXPECT_TRUE(eventually([&]() -> bool {
    return fails(echo(channel, "nobody"), Code::kUnavailable, "not reachable");
  }));
  start({Right::kRun});
  EXPECT_EQ(must(echo(channel, "again")), "again");
}

TEST_F(RemoteTest, DescriptorsAreRefusedAndTheSessionGoesOn) {
  start({Right::kRun});
  rpc::Channel channel(to(server_key.public_key));
  rpc::Request<Echo> request;
  request.attach(must(make_pipe()).read);
  EXPECT_TRUE(fails(channel.call<Echo>(request, Deadline::after(60s)), Code::kUnsupported));
  EXPECT_EQ(must(echo(channel, "next")), "next");
}

TEST(AllowList, ReadsAFileSavedOnWindowsAndNamesABadLine) {
  const TempDir folder;
  const Home home = must(Home::find(folder.path()));
  const std::string key(64, 'a');
  folder.write("allowed_keys",
               "\xEF\xBB\xBF" + std::string(64, 'A') + "\tci Write,BUILD\r\n# c\r\n");
  const rpc::AllowList expected{{key, {"ci", {Right::kWrite, Right::kBuild}}}};
  EXPECT_EQ(must(read_allow_list(home)), expected);

  folder.write("allowed_keys", "\n" + key + " ci build, write\n");
  EXPECT_TRUE(fails(read_allow_list(home), Code::kInvalidArgument, "allowed_keys:2: "));
}

}  // namespace
}  // namespace stoker::testing
