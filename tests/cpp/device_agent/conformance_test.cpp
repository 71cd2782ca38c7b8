// What every back end must do, through the public client and the real daemons. Set
// STOKER_TEST_DEVICE to run it on one more device, STOKER_AGENT_PLUGINS if a plug-in has it, and
// STOKER_TEST_BINARY to a build of the kernels if the pool has no compiler for it.
#include <gtest/gtest-spi.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "common/process/subprocess.h"
#include "services/client/device/agent_session.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/device/cuda_driver.h"
#include "services/schema/daemon.capnp.h"
#include "services/stack/keys.h"
#include "stoker/compiler.h"
#include "stoker/device.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker {
namespace {

using testing::eventually;
using testing::fails;
using testing::must;
using Values = std::vector<float>;

constexpr auto kFloat = dlpack::data_type_of<float>();

template <class T = float>
std::vector<T> values_of(const Tensor& tensor) {
  std::vector<T> values(tensor.size_bytes() / sizeof(T));
  must(tensor.copy_to(std::as_writable_bytes(std::span(values))));
  return values;
}

std::string beside_program(const char* name) {
  return must(read_file(local_file_system(), program_directory() / name, mebibytes(1)));
}

/// Has the daemons that start from now on run Vulkan under Khronos's validation layer.
void validate_vulkan() {
  ::setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation", 1);
  ::setenv("VK_LAYER_ENABLES", "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT", 1);
  // On many cores, lavapipe would get through the blocks of `gated_fill` too soon.
  ::setenv("LP_NUM_THREADS", "2", 1);
}

/// The layer prints in the executor, whose output goes to the agent's log.
void expect_no_validation_message(const testing::TestStack& stack) {
  stack.stop(Daemon::kAgent);
  const std::string log =
      must(read_file(local_file_system(), stack.home().log_file(Daemon::kAgent), mebibytes(64)));
  EXPECT_EQ(log.find("Validation "), std::string::npos) << log;
}

/// One client, with the suite's kernels built on demand. On a GPU that waits for running kernels,
/// so a test that holds one at a gate first asks for all that it will need.
class Client {
 public:
  explicit Client(Device opened) : device(std::move(opened)) {}

  Tensor tensor(Values values, std::string_view label = {}) const {
    const auto count = static_cast<int64_t>(values.size());
    return must(device.tensor({.data = values.data(), .ndim = 1, .dtype = kFloat, .shape = &count},
                              0, label));
  }

  const Kernel& kernel(const std::string& name) {
    if (!kernels_.contains(name)) {
      kernels_.emplace(name, must(build(name)));
    }
    return kernels_.at(name);
  }

  LaunchOptions one_block(LaunchOptions options = {}) const {
    if (device.info().max_block_threads != 0) {
      options.grid = {{1, 1, 1}};
      options.block = is_vulkan() ? std::nullopt : options.grid;
    }
    return options;
  }

  Status launch(const std::string& name, const std::vector<Argument>& arguments,
                LaunchOptions options = {}) {
    options = one_block(std::move(options));
    if (name == "gated_fill" && device.info().model.starts_with("llvmpipe")) {
      options.grid = {{65535, 1, 1}};  // It ends a long loop.
    }
    return kernel(name).launch(arguments, options);
  }

  /// By a kernel, except on Vulkan, which does not promise to run two at once.
  Status open_gate(const Tensor& gate, const Stream& stream) {
    if (!is_vulkan()) {
      return launch("fill", {gate, 1, 1}, {.stream = stream});
    }
    *static_cast<volatile float*>(gate.describe().data) = 1;
    return {};
  }

  Device device;

 private:
  bool is_vulkan() const { return device.info().target == "vulkan"; }

  Result<Kernel> build(const std::string& name) const {
    if (is_vulkan()) {
      return device.kernel({.text = beside_program("conformance_kernels.comp"),
                            .name = name,
                            .options = {"-DKERNEL_" + name}});
    }
    const auto binary = environment_variable("STOKER_TEST_BINARY");
    if (!binary || compile::check_target(device.info().target)) {
      return device.kernel({.text = beside_program("conformance_kernels.h"), .name = name});
    }
    const std::map<std::string, std::string> signatures{
        {"fill", "float*, float, long"},
        {"add", "const float*, float, float*, long"},
        {"gated_fill", "const float*, float*, float, long"},
        {"echo",
         "int8_t, float, uint16_t, double, int, float, long, double, bool, float, unsigned, "
         "double, short, float, uint8_t, double, long, float, int, double, double*"}};
    return device.load(must(read_file(local_file_system(), *binary, mebibytes(64))), name,
                       signatures.at(name));
  }

  std::map<std::string, Kernel> kernels_;
};

class Conformance : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const Status driver = GetParam().starts_with("cuda") ? cuda::load_driver() : Status();
        !driver) {
      GTEST_SKIP() << driver.error().message;
    }
    if (on_vulkan()) {
      validate_vulkan();
    }
    if (over_tcp()) {
      const std::string key = must(identity_of(stack_.home())).public_key;
      must(edit_allow_list(stack_.home(), key, rpc::Grant{"self", {rpc::Right::kRun}}));
      const auto session = must(agent::AgentSession::connect(stack_.stack()));
      name_ = fmt::format("{}@{}", name_.substr(0, name_.find('_')),
                          rpc::view(must(session->call<schema::DaemonStatus>())->getAddress()));
    }
    client_ = open();
  }

  void TearDown() override {
    if (on_vulkan()) {
      expect_no_validation_message(stack_);
    }
  }

  static bool on_vulkan() { return GetParam().starts_with("vulkan"); }
  /// As from another host.
  static bool over_tcp() { return GetParam().ends_with("_over_tcp"); }

  Client open(DeviceOptions options = {}) const {
    options.stack = stack_.stack();
    return Client(must(Device::open(name_, options)));
  }

  DeviceInfo listed() const {
    const DeviceList list = must(list_devices(stack_.stack()));
    return *std::ranges::find(list.devices, client_.device.info().uuid, &DeviceInfo::uuid);
  }

  testing::TestStack stack_{over_tcp() ? "[agent]\nlisten = '127.0.0.1:0'\n" : ""};
  std::string name_ = GetParam();
  Client client_{Device(nullptr)};
};

TEST_P(Conformance, LaunchesRunInOrderPastTheLengthOfTheRing) {
  const Tensor x = client_.tensor({0, 1, 2});
  for (int i = 0; i < 3000; ++i) {
    must(client_.launch("add", {x, 1, x, 3}));
  }
  EXPECT_EQ(values_of(x), (Values{3000, 3001, 3002}));
}

TEST_P(Conformance, EveryScalarTypeArrivesWhole) {
  const Tensor out = must(client_.device.empty(dlpack::data_type_of<double>(), {20}));
  must(client_.launch(
      "echo", {-128, 1.5,    65535, 0.1, -7,  2.5,      -(1L << 40), 0.2, true, 3.5, 4000000000U,
               0.3,  -32768, 4.5,   255, 0.4, 1L << 41, 5.5,         -9,  0.5,  out}));
  EXPECT_EQ(values_of<double>(out),
            (std::vector<double>{-128, 1.5, 65535,  0.1, -7,  2.5, -0x1p40, 0.2, 1,  3.5,
                                 4e9,  0.3, -32768, 4.5, 255, 0.4, 0x1p41,  5.5, -9, 0.5}));
}

TEST_P(Conformance, WrongLaunchesAreRefusedBeforeTheyRun) {
  const Tensor x = client_.tensor({1, 2});
  const auto refused = [&](const std::vector<Argument>& arguments, std::string_view text) {
    return fails(client_.launch("fill", arguments), Code::kInvalidArgument, text);
  };
  EXPECT_TRUE(refused({x, 1}, "fill(float32*, float32, int64) takes 3 arguments"));
  EXPECT_TRUE(refused({must(x.view(dlpack::data_type_of<int32_t>(), {2})), 1, 2}, "int32[2]"));
  EXPECT_TRUE(refused({7, 1, 2}, "not a tensor"));
  EXPECT_TRUE(refused({x, x, 2}, "not given a number"));
  EXPECT_TRUE(refused({x, 1, 2.0}, "floating-point"));
  EXPECT_TRUE(refused({x, 1e300, 2}, "does not fit"));
  EXPECT_TRUE(refused({x, 1, ~uint64_t{0}}, "does not fit"));
  EXPECT_TRUE(refused({open().tensor({1, 2}), 1, 2}, "another device"));
  const std::vector<Argument> good{x, 9, 2};
  for (const uint32_t extent : {0U, 100000U}) {
    EXPECT_TRUE(
        fails(client_.kernel("fill").launch(good, {.grid = {{1, extent, 1}}, .block = {{1, 1, 1}}}),
              Code::kInvalidArgument, "grid"));
  }
  EXPECT_TRUE(fails(client_.launch("fill", good, {.stream = open().device.default_stream()}),
                    Code::kInvalidArgument, "another device"));
  EXPECT_EQ(values_of(x), (Values{1, 2}));
}

TEST_P(Conformance, ViewAtAByteOffsetKeepsItsValuesThroughExport) {
  Values source(8);
  std::iota(source.begin(), source.end(), 0.0F);
  const int64_t count = 4;
  const Tensor x = must(client_.device.tensor(
      {.data = source.data(), .ndim = 1, .dtype = kFloat, .shape = &count, .byte_offset = 16}));
  dlpack::ManagedTensorVersioned* lent = must(must(x.view(kFloat, {3}, 4)).to_dlpack());
  EXPECT_EQ(values_of(must(client_.device.tensor(lent->dl_tensor))), (Values{5, 6, 7}));
  const int64_t backwards = -1;
  dlpack::Tensor reversed = lent->dl_tensor;
  reversed.strides = &backwards;
  reversed.byte_offset += 8;
  EXPECT_EQ(values_of(must(client_.device.tensor(reversed))), (Values{7, 6, 5}));
  lent->deleter(lent);
}

TEST_P(Conformance, FaultFailsQueuedWorkOnlyAndEverythingElseCarriesOn) {
  Client other = open();
  const Tensor theirs = other.tensor({1});
  const Tensor x = client_.tensor({1, 2});
  const Tensor gate = client_.tensor({0});
  const Stream stream = client_.device.default_stream();
  const Stream opener = must(client_.device.stream());
  client_.kernel("fill");
  must(client_.launch("add", {x, 1, x, 2}));
  const Event before = must(stream.record());
  must(before.synchronize());
  must(client_.launch("gated_fill", {gate, nullptr, 1, 1}));
  const Event after = must(stream.record());
  must(client_.launch("add", {x, 100, x, 2}));
  std::ignore = client_.open_gate(gate, opener);

  EXPECT_TRUE(fails(client_.device.synchronize(), Code::kKernelFault, "gated_fill"));
  EXPECT_TRUE(must(before.query()));
  EXPECT_TRUE(fails(after.synchronize(), Code::kKernelFault));
  EXPECT_TRUE(fails(stream.wait(after), Code::kKernelFault));
  must(client_.launch("add", {x, 1, x, 2}));
  EXPECT_EQ(values_of(x), (Values{3, 4}));
  must(other.launch("add", {theirs, 1, theirs, 1}));
  EXPECT_EQ(values_of(theirs), Values{2});
  EXPECT_EQ(listed().faults, 1);
  EXPECT_NE(listed().last_fault.find("gated_fill"), std::string::npos);
  EXPECT_EQ(listed().lost, "");
  EXPECT_EQ(stack_.metric(Daemon::kAgent,
                          fmt::format(R"(stoker_agent_faults_total{{cause="crash",device="{}"}})",
                                      listed().name)),
            1);
}

TEST_P(Conformance, EndlessKernelIsStoppedAtItsTimeout) {
  const Tensor x = client_.tensor({0});
  must(client_.launch("gated_fill", {x, x, 1, 1}, {.timeout = 100ms}));
  EXPECT_TRUE(fails(client_.device.synchronize(), Code::kTimeout, "kernel gated_fill was stopped"));
  must(client_.launch("fill", {x, 5, 1}));
  EXPECT_EQ(values_of(x), Values{5});
}

TEST_P(Conformance, StreamWaitsForAnotherStreamsEvent) {
  const Tensor gate = client_.tensor({0});
  const Tensor x = client_.tensor({0, 0});
  const Tensor y = client_.tensor({0, 0});
  const Stream producer = must(client_.device.stream());
  const Stream consumer = must(client_.device.stream());
  client_.kernel("fill");
  client_.kernel("add");
  const Event start = must(producer.record());
  must(start.synchronize());
  const auto began = std::chrono::steady_clock::now();
  must(client_.launch("gated_fill", {gate, x, 7, 2}, {.stream = producer}));
  const Event filled = must(producer.record());
  must(consumer.wait(filled));
  must(client_.launch("add", {x, 1, y, 2}, {.stream = consumer}));
  EXPECT_FALSE(eventually([&] { return must(consumer.query()); }, 200ms));
  EXPECT_FALSE(must(filled.query()));

  const Duration gated = std::chrono::steady_clock::now() - began;
  must(client_.open_gate(gate, client_.device.default_stream()));
  EXPECT_EQ(values_of(y), (Values{8, 8}));
  EXPECT_GE(must(filled.elapsed_since(start)), gated);
}

TEST_P(Conformance, GraphSharesTemporariesAndTakesNewArguments) {
  const Tensor x = client_.tensor(Values(64, 1));
  const Tensor y = client_.tensor(Values(64, 0));
  Graph graph = client_.device.graph();
  Argument from = x;
  for (int i = 0; i < 5; ++i) {
    const Argument to = i == 4 ? Argument(y) : Argument(must(graph.temporary(kFloat, {64})));
    must(graph.add(client_.kernel("add"), {from, 1, to, 64}, client_.one_block()));
    from = to;
  }
  EXPECT_EQ(must(graph.instantiate()), 2 * x.size_bytes());
  must(graph.launch());
  EXPECT_EQ(values_of(y), Values(64, 6));

  must(graph.set_argument(0, 0, client_.tensor(Values(64, 10))));
  must(graph.set_argument(2, 1, 100));
  EXPECT_TRUE(fails(graph.set_argument(2, 3, 0.5), Code::kInvalidArgument));
  EXPECT_TRUE(fails(graph.temporary(kFloat, {1}), Code::kInvalidArgument, "instantiated"));
  must(graph.launch(must(client_.device.stream())));
  EXPECT_EQ(values_of(y), Values(64, 114));
}

TEST_P(Conformance, BufferDroppedWhileQueuedIsNotReusedUntilTheLaunchEnds) {
  const Tensor gate = client_.tensor({0});
  const Stream opener = must(client_.device.stream());
  must(must(opener.record()).synchronize());
  client_.kernel("fill");
  must(client_.launch("gated_fill", {gate, client_.tensor({0}), 7, 1}));
  const Tensor later = client_.tensor({1});
  must(client_.open_gate(gate, opener));
  EXPECT_EQ(values_of(later), Values{1});
  EXPECT_EQ(must(client_.device.memory_stats()).buffers, 2);
}

TEST_P(Conformance, PublishedTensorOutlivesItsClientAndIsReadOnly) {
  {
    const Client publisher = open();
    must(publisher.device.publish("weights", publisher.tensor({1, 2}).describe()));
  }
  ASSERT_TRUE(eventually([&] { return listed().clients == 1; }));
  const Tensor weights = must(client_.device.attach("weights"));
  must(client_.device.unpublish("weights"));
  EXPECT_TRUE(fails(client_.device.attach("weights"), Code::kNotFound));
  EXPECT_TRUE(fails(client_.launch("fill", {weights, 0, 2}), Code::kInvalidArgument, "read-only"));
  EXPECT_TRUE(fails(weights.zero(), Code::kInvalidArgument, "read-only"));
  const Tensor y = client_.tensor({0, 0});
  must(client_.launch("add", {weights, 1, y, 2}));
  EXPECT_EQ(values_of(y), (Values{2, 3}));
}

TEST_P(Conformance, DebugModeNamesTheOverrunBufferEveryTime) {
  Client careful = open({.debug = true});
  const Tensor x = careful.tensor({1, 2, 3}, "logits");
  for (int attempt = 0; attempt < 2; ++attempt) {
    must(careful.launch("fill", {x, 0, 4}));
    EXPECT_TRUE(fails(careful.device.synchronize(), Code::kKernelFault,
                      "kernel fill wrote past the end of argument 0, buffer 1 \"logits\""));
  }
  must(careful.launch("fill", {x, 4, 3}));
  EXPECT_EQ(values_of(x), (Values{4, 4, 4}));
}

TEST_P(Conformance, MemoryCanBeReleasedAndMappedAgainAndEmptyTensorsLaunch) {
  for (int round = 0; round < 3; ++round) {
    {
      const Tensor x = must(client_.device.empty(kFloat, {1 << 20}));
      must(client_.launch("fill", {client_.tensor({}), 1, 0}));
      must(client_.launch("fill", {x, round, 1 << 20}));
      EXPECT_EQ(values_of(x).back(), round);
    }
    must(client_.device.empty_cache());
    EXPECT_EQ(listed().reserved_bytes, 0);
  }
}

std::vector<std::string> devices_under_test() {
  std::vector<std::string> names{"cpu", "cpu_over_tcp", "cuda", "cuda_over_tcp"};
  // The sanitizers would report on the driver, which is not built for them.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  names.emplace_back("vulkan");
#endif
  if (const auto extra = environment_variable("STOKER_TEST_DEVICE");
      extra && std::ranges::count(names, *extra) == 0) {
    names.push_back(*extra);
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Devices, Conformance, ::testing::ValuesIn(devices_under_test()),
                         [](const auto& instance) {
                           std::string name = instance.param;
                           std::erase_if(name,
                                         [](char c) { return std::isalnum(c) == 0 && c != '_'; });
                           return name;
                         });

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(VulkanValidation, IsOnAndItsMessageFailsATest) {
  validate_vulkan();
  const testing::TestStack stack;
  const Artifact built = must(Compiler(stack.stack())
                                  .build({.source = beside_program("conformance_kernels.comp"),
                                          .target = "vulkan",
                                          .options = {"-DKERNEL_fill"}}));
  // `OpCapability Int64` becomes `OpCapability Shader`. That is invalid, and harms no driver.
  std::string invalid = built.bytes;
  invalid.at(invalid.find(std::string("\x11\0\x02\0\x0B", 5)) + 4) = 1;
  std::ignore = must(Device::open("vulkan", {.stack = stack.stack()})).load(invalid, "fill", "");
  EXPECT_NONFATAL_FAILURE(expect_no_validation_message(stack), "Int64");
}
#endif

}  // namespace
}  // namespace stoker
