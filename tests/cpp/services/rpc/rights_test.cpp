#include <capnp/schema-parser.h>
#include <gtest/gtest.h>

#include <set>

#include "common/digest.h"
#include "services/rpc/frame_socket.h"
#include "services/rpc/side_socket.h"
#include "services/schema/daemon.capnp.h"
#include "services/schema/rpc.capnp.h"
#include "services/stack/connect.h"
#include "services/stack/keys.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::testing {
namespace {

using Names = std::set<std::string>;

/// Read from the schemas' text, so that a new method cannot be overlooked.
std::map<std::string, std::uint64_t> every_method() {
  const kj::Own<kj::Filesystem> disk = kj::newDiskFilesystem();
  const auto folder = [&](const char* path) {
    return disk->getRoot().openSubdir(kj::Path(nullptr).eval(path));
  };
  const auto schemas = folder(STOKER_SCHEMAS);
  const auto includes = folder(STOKER_CAPNP_INCLUDES);
  const kj::ReadableDirectory* const imports = includes.get();
  const capnp::SchemaParser parser;
  std::map<std::string, std::uint64_t> methods;
  for (const kj::String& name : schemas->listNames()) {
    if (!name.endsWith(".capnp")) {
      continue;
    }
    const auto file = parser.parseFromDirectory(*schemas, kj::Path(name), {&imports, 1});
    for (const auto node : file.getProto().getNestedNodes()) {
      if (file.getNested(node.getName()).findNested("Request") != nullptr) {
        methods.emplace(node.getName(), node.getId());
      }
    }
  }
  return methods;
}

/// Sends an empty request of every method, and names those that get past the daemon's guards.
Names methods_served(const rpc::Remote& remote) {
  const auto raw = [](const std::string& key) {
    return std::string(text_of(Digest::from_hex(key).value_or(Digest()).bytes));
  };
  zmq::context_t context;
  zmq::socket_t socket(context, zmq::socket_type::dealer);
  socket.set(zmq::sockopt::curve_serverkey, raw(remote.server_key));
  socket.set(zmq::sockopt::curve_publickey, raw(remote.identity.public_key));
  socket.set(zmq::sockopt::curve_secretkey, raw(remote.identity.secret_key));
  socket.set(zmq::sockopt::routing_id, rpc::routing_name(1));
  socket.set(zmq::sockopt::rcvtimeo, 60'000);
  socket.set(zmq::sockopt::linger, 0);
  socket.connect("tcp://" + remote.address);

  Names served;
  std::uint64_t sent = 0;
  for (const auto& [name, id] : every_method()) {
    rpc::Outgoing<schema::RequestHeader> header;
    header->setVersion(schema::PROTOCOL_VERSION);
    header->setId(++sent);
    header->setMethod(id);
    socket.send(rpc::to_frame(must(header.pack())), zmq::send_flags::sndmore);
    socket.send(rpc::to_frame(must(rpc::Request<schema::Ping>().pack())), zmq::send_flags::none);
    zmq::message_t head;
    zmq::message_t body;
    if (!socket.recv(head) || !socket.recv(body)) {
      throw std::runtime_error("no reply to " + name);
    }
    const auto code = static_cast<Code>(
        must(rpc::parse_frame<schema::ReplyHeader>(std::move(head)))->getErrorCode());
    if (code != Code::kPermissionDenied && code != Code::kUnsupported) {
      served.insert(name);
    }
  }
  return served;
}

TEST(Rights, AKeyThatMayOnlyReadReachesNoMethodThatChangesAnything) {
  std::string config;
  for (const Daemon daemon : kDaemons) {
    config += fmt::format("[{}]\nlisten = \"127.0.0.1:0\"\n", name_of(daemon));
  }
  const TestStack server(config);
  const TempDir client;
  const std::string key = must(identity_of(must(Home::find(client.path())))).public_key;
  must(edit_allow_list(server.home(), key, rpc::Grant{"reader", {rpc::Right::kRead}}));

  const std::map<Daemon, Names> expected{
      {Daemon::kCache, {"Ping", "CacheContains", "CacheGet"}},
      {Daemon::kCompile, {"Ping"}},
      {Daemon::kStager, {"Ping"}},
      {Daemon::kAgent, {"Ping"}},
  };
  for (const auto& [daemon, names] : expected) {
    rpc::Channel local(must(channel_options(server.stack(), daemon)));
    rpc::Request<schema::DaemonStatus> request;
    const auto status = must(local.call<schema::DaemonStatus>(request, Deadline::after(60s)));
    const auto options =
        must(channel_options({.home = client.path()}, daemon, rpc::view(status->getAddress())));
    EXPECT_EQ(methods_served(options.remote.value_or(rpc::Remote())), names) << name_of(daemon);
  }
}

}  // namespace
}  // namespace stoker::testing
