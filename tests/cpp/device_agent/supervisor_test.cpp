#include <cstdlib>

#include "device_agent/backends/backend.h"
#include "device_agent/supervisor/watchdog.h"
#include "services/client/device/agent_session.h"
#include "services/schema/daemon.capnp.h"
#include "stoker/device.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::agent {
namespace {

using namespace schema;
using testing::eventually;
using testing::fails;
using testing::must;

std::shared_ptr<AgentSession> open_raw(const testing::TestStack& stack) {
  auto session = must(AgentSession::connect(stack.stack()));
  rpc::Request<AgentOpen> request;
  request->setDevice("cpu");
  request->setQueueVersion(kQueueVersion);
  must(session->call<AgentOpen>(request));
  return session;
}

TEST(Supervisor, FreedAndForeignHandlesAreErrors) {
  const testing::TestStack stack;
  const auto mine = open_raw(stack);
  const auto theirs = open_raw(stack);
  must(theirs->call<AgentAllocate>());
  rpc::Request<AgentFree> free;
  free->initBuffers(1).set(0, must(mine->call<AgentAllocate>())->getBuffer().getHandle());
  EXPECT_TRUE(fails(theirs->call<AgentFree>(free), Code::kInvalidArgument, "does not belong"));
  must(mine->call<AgentFree>(free));
  must(mine->call<AgentAllocate>());
  EXPECT_TRUE(fails(mine->call<AgentFree>(free), Code::kInvalidArgument, "has been freed"));
}

TEST(Supervisor, RequestsOutOfTurnOrOfAnotherVersionAreRefused) {
  const testing::TestStack stack("[agent]\nmax_clients = 1\n");
  const auto unopened = must(AgentSession::connect(stack.stack()));
  EXPECT_TRUE(fails(unopened->call<AgentAllocate>(), Code::kDeviceLost, "no device open"));
  rpc::Request<AgentOpen> newer;
  newer->setQueueVersion(kQueueVersion + 1);
  EXPECT_TRUE(fails(unopened->call<AgentOpen>(newer), Code::kUnsupported, "version"));

  const auto session = open_raw(stack);
  EXPECT_TRUE(
      fails(Device::open("cpu", {.stack = stack.stack()}), Code::kOverloaded, "max_clients"));
  EXPECT_TRUE(fails(session->call<AgentPublish>(), Code::kInvalidArgument));
  EXPECT_TRUE(fails(session->call<AgentAddKernel>(), Code::kInvalidArgument));
  rpc::Request<AgentStartStream> stream;
  stream->setIndex(kMaxStreams);
  EXPECT_TRUE(fails(session->call<AgentStartStream>(stream), Code::kInvalidArgument));
  must(session->call<AgentRecover>());
  must(session->call<AgentAllocate>());
}

TEST(Supervisor, CopiesAndBatchesThatDoNotFitAreRefused) {
  const testing::TestStack stack;
  const auto session = open_raw(stack);
  const auto allocated = must(session->call<AgentAllocate>());
  const auto read = [&](uint64_t segment, uint64_t offset, uint64_t bytes) {
    rpc::Request<AgentRead> request;
    request->getRange().setSegment(segment);
    request->getRange().setOffset(offset);
    request->getRange().setBytes(bytes);
    return session->call<AgentRead>(request);
  };
  const uint64_t segment = allocated->getBuffer().getSegment();
  const uint64_t size = allocated->getBuffer().getSegmentBytes();
  EXPECT_TRUE(fails(read(segment + 1, 0, 1), Code::kInvalidArgument, "no segment"));
  EXPECT_TRUE(fails(read(segment, size - 1, 2), Code::kInvalidArgument, "cannot copy"));
  EXPECT_TRUE(fails(read(segment, ~uint64_t{0}, 2), Code::kInvalidArgument, "cannot copy"));
  EXPECT_EQ(must(read(segment, size - 2, 2))->getData().size(), 2);

  rpc::Request<AgentWrite> write;
  write->getRange().setSegment(segment);
  write->initData(1);
  EXPECT_TRUE(fails(session->call<AgentWrite>(write), Code::kInvalidArgument, "fill its range"));
  rpc::Request<AgentRelay> batch;
  auto stream = batch->initStreams(kMaxStreams)[kDefaultStream];
  stream.setSubmitted(1);
  stream.initCommands(1).init(0, sizeof(QueuedCommand) + 1);
  EXPECT_TRUE(fails(session->call<AgentRelay>(batch), Code::kInvalidArgument, "does not fit"));
}

TEST(Supervisor, LostDeviceIsToldFromABadKernelAndHeals) {
  const testing::TempDir folder;
  ::setenv("UNPLUGGED", (folder.path() / "unplugged").c_str(), 1);
  const testing::TestStack stack("[agent]\nplugins = '" PLUGIN_V1 "'\n");
  const DeviceOptions options{.stack = stack.stack()};
  const Device device = must(Device::open("plug", options));
  const Kernel store =
      must(device.kernel({.text = "void store(int* x) { *x = 7; }", .name = "store"}));
  const Tensor x = must(device.empty(dlpack::data_type_of<int>(), {1}));
  const auto problem = [&] {
    return std::string(
        must(must(AgentSession::connect(stack.stack()))->call<DaemonStatus>())->getProblem());
  };

  const Device waiting = must(Device::open("plug", options));
  const Kernel endless =
      must(waiting.kernel({.text = "void f() { for (volatile int i = 1; i;) {} }", .name = "f"}));
  must(endless.launch({}, {.timeout = std::chrono::milliseconds::max()}));

  const Path marker = folder.write("unplugged", "");
  must(store(nullptr));
  EXPECT_TRUE(
      fails(device.synchronize(), Code::kDeviceLost, "plug:0 is lost: it fell off the bus"));
  EXPECT_TRUE(fails(waiting.synchronize(), Code::kDeviceLost, "fell off the bus"));
  EXPECT_TRUE(fails(Device::open("plug", options), Code::kDeviceLost));
  EXPECT_TRUE(eventually([&] { return !problem().empty(); }));
  EXPECT_EQ(stack.metric(Daemon::kAgent, R"(stoker_agent_device_healthy{device="plug:0"})"), 0);
  const Device fallback =
      must(Device::open_first(std::vector<std::string>{"plug", "cpu"}, options));
  EXPECT_EQ(fallback.info().name, "cpu:0");
  EXPECT_NE(fallback.passed_over().at("plug").find("fell off"), std::string::npos);
  must(store(x));
  EXPECT_TRUE(fails(device.synchronize(), Code::kDeviceLost));

  std::filesystem::remove(marker);
  EXPECT_TRUE(eventually([&] { return problem().empty(); }));
  must(store(x));
  must(device.synchronize());
  EXPECT_EQ(*static_cast<int*>(x.describe().data), 7);
}

TEST(Backends, PluginOfAnotherMajorVersionIsRefused) {
  EXPECT_TRUE(
      fails(load_backend(PLUGIN_V2), Code::kUnsupported, "ABI 2.2, and this agent has 1.2"));
  EXPECT_TRUE(fails(load_backend("/no/such.so"), Code::kInvalidArgument, "/no/such.so"));
}

TEST(Watchdog, TimesACommandFromItsStartAndExcusesOneThatIsHeldBack) {
  const auto queue = std::make_unique<LaunchQueue>();
  CommandRing& ring = queue->rings[kDefaultStream];
  ring.commands[0].timeout_ms = 1000;
  ring.submitted = 1;
  queue->paused = 1;
  Watchdog watchdog;
  Instant now;
  EXPECT_FALSE(watchdog.check(*queue, now));
  EXPECT_FALSE(watchdog.check(*queue, now += 1h));
  queue->paused = 0;
  EXPECT_FALSE(watchdog.check(*queue, now));
  EXPECT_FALSE(watchdog.check(*queue, now += 10s));
  EXPECT_FALSE(Watchdog(watchdog).check(*queue, now + 1min).value().limit);
  ring.started = 1;
  EXPECT_FALSE(watchdog.check(*queue, now));
  EXPECT_FALSE(watchdog.check(*queue, now += 900ms));
  EXPECT_EQ(watchdog.check(*queue, now += 200ms).value().limit, 1s);
}

TEST(Watchdog, ExcusesWhatADriverHoldsBehindAnotherStreamsKernel) {
  for (const Operation operation : {Operation::kLoad, Operation::kLaunch}) {
    const auto queue = std::make_unique<LaunchQueue>();
    CommandRing& busy = queue->rings[kDefaultStream];
    busy.commands[0].operation = Operation::kLaunch;
    busy.submitted = busy.started = 1;
    CommandRing& held = queue->rings[kLoadStream];
    held.commands[0].operation = operation;
    held.commands[0].timeout_ms = 1000;
    held.submitted = 1;
    // A load waits inside the driver, and a launch for its memory, before it starts.
    held.started = operation == Operation::kLoad ? 1 : 0;
    Watchdog with_driver(true);
    Watchdog without(false);
    Instant now;
    EXPECT_FALSE(with_driver.check(*queue, now) || without.check(*queue, now));
    EXPECT_FALSE(with_driver.check(*queue, now += 1h));
    EXPECT_EQ(without.check(*queue, now).value().stream, kLoadStream);
    busy.completed = 1;
    EXPECT_FALSE(with_driver.check(*queue, now));
    EXPECT_EQ(with_driver.check(*queue, now += 1min).value().stream, kLoadStream);
  }
}

}  // namespace
}  // namespace stoker::agent
