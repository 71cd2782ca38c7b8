// The launch ring, as an executor runs it and as the supervisor reads what is left. The back end
// runs nothing, and this file stands in for fatal_errors.cpp, so that dying only throws.
#include <cstring>

#include "common/shared_memory.h"
#include "common/text.h"
#include "device_agent/executor/fatal_errors.h"
#include "device_agent/executor/stream_runner.h"
#include "device_agent/supervisor/fault_report.h"
#include "services/contracts/cache/packing.h"
#include "services/rpc/message.h"
#include "tests/fuzz/target.h"

namespace stoker {
namespace {

struct Death : std::exception {};

}  // namespace

void agent::set_current_stream(uint32_t /*stream*/) {}
void agent::die(const CrashReport& /*report*/) { throw Death(); }
void agent::die(const Error& /*error*/) { throw Death(); }

namespace fuzz {
namespace {

using namespace agent;

constexpr std::size_t kMostCommands = 2 * kMaxGraphNodes;

/// The front of an input. Commands follow, each behind its length in words.
struct Scene {
  uint64_t stream;
  uint64_t position;
  /// The rest is what the supervisor finds, after whatever a kernel did.
  uint64_t started;
  uint64_t completed;
  uint64_t overdue;
  std::array<uint32_t, 4> report;
  uint64_t address;
};

/// Every segment is this memory, so a sanitizer sees a redzone that lies outside.
std::array<std::byte, 8192> segment_memory;
uint32_t launches = 0;
uint32_t unfinished = 0;

StokerStatus note_launch(const StokerLaunch* launch) {
  expect(launch->arguments != nullptr && launch->extents != nullptr, "a launch has its arguments");
  ++launches;
  ++unfinished;
  return STOKER_OK;
}

constexpr StokerBackend kBackend{
    .import_memory =
        [](StokerDevice*, int, uint64_t, int, StokerMemory**, uint64_t* address, StokerError*) {
          *address = reinterpret_cast<uint64_t>(segment_memory.data());
          return STOKER_OK;
        },
    .write_memory =
        [](StokerDevice*, uint64_t address, const void* from, uint64_t size, StokerError*) {
          std::memcpy(reinterpret_cast<void*>(address), from, size);
          return STOKER_OK;
        },
    .read_memory =
        [](StokerDevice*, uint64_t address, void* to, uint64_t size, StokerError*) {
          std::memcpy(to, reinterpret_cast<void*>(address), size);
          return STOKER_OK;
        },
    .load_kernel =
        [](StokerDevice*, const StokerKernelSource* source, StokerKernel** kernel, StokerError*) {
          *kernel = reinterpret_cast<StokerKernel*>(&launches);
          return source->entry[0] == 'b' ? STOKER_INVALID_ARGUMENT : STOKER_OK;
        },
    .create_stream = [](StokerDevice*, StokerStream**, StokerError*) { return STOKER_OK; },
    .launch = [](StokerStream*, StokerKernel*, const StokerLaunch* launch,
                 StokerError*) { return note_launch(launch); },
    .poll_stream =
        [](StokerStream*, uint32_t* count, StokerError*) {
          *count = unfinished /= 2;
          return STOKER_OK;
        },
    .launch_graph =
        [](StokerStream*, const StokerGraph* graph, StokerError*) {
          expect(graph->count <= kMaxGraphNodes, "a graph is within its limit");
          for (const StokerLaunch* launch : std::span(graph->launches, graph->count)) {
            note_launch(launch);
          }
          return STOKER_OK;
        }};

/// What one client holds: a good kernel and a bad one, and a plain segment and a guarded one.
struct Client final : MemorySource {
  Client() {
    for (const char* name : {"good", "bad"}) {
      rpc::Outgoing<schema::AgentAddKernel::Request> request;
      request->setName(name);
      request->setEntry(name);
      request->setBinary(rpc::data(name));
      messages.push_back(must(kernels.add(request.get()))->message);
      table.add_kernel(messages.back(), {});
      models.add(messages.back().id, "/nonexistent");
    }
    ControlMessage segment{.id = 1, .bytes = segment_memory.size()};
    must(table.add_segment(segment, {}));
    segment = {.id = 2, .bytes = segment.bytes, .guarded_offset = 64, .guarded = 1};
    must(table.add_segment(segment, {}));
  }

  Bytes round_up(Bytes size) const override { return size; }
  Result<std::shared_ptr<Memory>> reserve(Bytes size) override {
    return std::make_shared<Memory>(Memory{Fd(), size});
  }

  /// An executor rightly waits for an unknown id or an unreached position, until it is killed.
  void make_runnable(QueuedCommand& command, uint32_t stream) const {
    command.kernel = messages[command.kernel % messages.size()].id;
    for (QueuedArgument& argument : command.arguments) {
      argument.segment %= 3;
      argument.buffer = argument.buffer == 1 ? buffer : argument.buffer;
    }
    if (command.operation == Operation::kModel) {
      command.arguments[0] = {0, 1, segment_memory.size(), buffer};
    }
    if (command.operation == Operation::kWait && command.target % kMaxStreams == stream) {
      command.position = 0;
    }
  }

  SystemClock clock;
  KernelStore kernels;
  std::vector<ControlMessage> messages;
  ResourceTable table{kBackend, nullptr};
  ModelTable models{table, {"/nonexistent", ""}, {}};
  Allocator allocator{*this, {.quota = mebibytes(64)}, clock};
  uint64_t buffer = must(allocator.allocate({64}, "weights"))->handle;
};

void supervise(const Scene& scene, const LaunchQueue& queue, const Client& client) {
  Watchdog watchdog;
  watchdog.check(queue, {});
  const auto overdue = watchdog.check(queue, Instant(Duration(scene.overdue >> 1U)));
  const auto [kind, stream, number, has_address] = scene.report;
  const ExecutorProcess::Ending ending{
      .report = CrashReport{CrashReport::Kind{kind}, stream, number, has_address, scene.address}};
  const Error fault = explain_fault({ending, overdue, queue, client.kernels, client.allocator});
  expect(fault.code != Code::kDeviceLost && fault.code <= kLastCode, "a kernel loses no device");
  expect(printable(fault.message) == fault.message, "a report is safe to show");
}

bool launch_ring(std::string_view input) {
  cache::Unpacker in(input);
  Scene scene{};
  in.raw(sizeof scene).copy(reinterpret_cast<char*>(&scene), sizeof scene);
  const SharedMemory memory = must(SharedMemory::create("fuzz", {sizeof(LaunchQueue)}));
  auto& queue = *reinterpret_cast<LaunchQueue*>(memory.data());
  for (CommandRing& other : queue.rings) {
    other.submitted = other.completed = UINT64_MAX;
  }
  Client client;
  const auto stream = static_cast<uint32_t>(scene.stream % kMaxStreams);
  CommandRing& ring = queue.rings.at(stream);
  uint64_t count = 0;
  for (; !in.at_end() && count < kMostCommands; ++count) {
    QueuedCommand& command = ring.commands.at((scene.position + count) % kRingCapacity);
    in.raw(8 * in.number<uint8_t>()).copy(reinterpret_cast<char*>(&command), sizeof command);
    client.make_runnable(command, stream);
  }
  ring.started = ring.completed = scene.position;
  ring.submitted = scene.position + count + 1;  // The last is all zeros, which ends the executor.
  launches = unfinished = 0;
  try {
    StreamRunner(queue, stream, client.table, client.models).run();
  } catch (const Death&) {
    expect(launches <= count && ring.completed - scene.position <= count,
           "only what was submitted runs");
  }
  ring.started = scene.position + scene.started;
  ring.completed = scene.position + scene.completed;
  supervise(scene, queue, client);
  return launches > 0;
}

std::string launch_ring_seed() {
  const Scene scene{.stream = 1,
                    .position = kRingCapacity - 2,
                    .started = 2,
                    .completed = 1,
                    .report = {0, 1, 11, 1}};
  cache::Packer out;
  out.raw(text_of(std::as_bytes(std::span(&scene, 1))));
  const auto launch = [](uint32_t nodes, uint64_t segment) {
    return QueuedCommand{.operation = Operation::kLaunch,
                         .target = nodes,
                         .timeout_ms = 10,
                         .argument_count = 1,
                         .arguments = {{{0, segment, 64, 1}}}};
  };
  for (const QueuedCommand& command :
       {QueuedCommand{.operation = Operation::kLoad, .kernel = 1}, launch(0, 2), launch(2, 1),
        launch(0, 0), QueuedCommand{Operation::kRecord, 3}, QueuedCommand{Operation::kWait, 2}}) {
    out.number(static_cast<uint8_t>(command.used_bytes() / 8));
    out.raw(text_of(std::as_bytes(std::span(&command, 1)).first(command.used_bytes())));
  }
  return out.take();
}

}  // namespace

std::vector<Target> ring_targets() { return {{"launch-ring", launch_ring, launch_ring_seed}}; }

}  // namespace fuzz
}  // namespace stoker
