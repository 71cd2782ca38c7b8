// stoker-executor, the disposable process in which one client's kernels run. Only stoker-agent
// starts it, as `stoker-executor VERSION BACK_END ORDINAL MEMORY_LIMIT MODELS LIBTORCH
// ONNXRUNTIME [fork-server]`. The main thread applies the supervisor's control messages, and each
// stream has a thread that runs its ring of the launch queue.
#include <malloc.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "common/catching.h"
#include "common/shared_memory.h"
#include "device_agent/executor/confinement.h"
#include "device_agent/executor/fatal_errors.h"
#include "device_agent/executor/fork_server_loop.h"
#include "device_agent/executor/onnx_loader.h"
#include "device_agent/executor/stream_runner.h"
#include "device_agent/executor/torch_loader.h"

namespace stoker::agent {
namespace {

struct Arguments {
  std::string backend;
  uint32_t ordinal;
  Bytes memory_limit;
  Path models;
  ModelRuntimes runtimes;
  bool as_fork_server;
};

/// Synchronizes this thread with the streams' threads before it drops a resource. The client frees
/// a resource only after its last launch has completed, but that news reaches this thread through
/// two other processes. Reading the counts gives the same ordering within this one.
void synchronize_with_streams(const SharedMemory& queue) {
  if (queue.data() != nullptr) {
    for (const CommandRing& ring : reinterpret_cast<const LaunchQueue*>(queue.data())->rings) {
      (void)ring.completed.load();
    }
  }
}

Status serve(ResourceTable& table, ModelTable& models) {
  SharedMemory queue;
  while (auto received = receive_message(kControlDescriptor)) {
    auto& [message, descriptor] = *received;
    switch (message.kind) {
      case ControlMessage::Kind::kBind: {
        STOKER_ASSIGN(queue,
                      SharedMemory::map(std::move(descriptor), SharedMemory::Access::kReadWrite));
        queue.close_descriptor();
        break;
      }
      case ControlMessage::Kind::kStartStream:
        STOKER_TRY(catching([&, id = message.id] {
          std::thread([&table, &models, shared = queue.data(), index = static_cast<uint32_t>(id)] {
            StreamRunner(*reinterpret_cast<LaunchQueue*>(shared), index, table, models).run();
          }).detach();
        }));
        break;
      case ControlMessage::Kind::kAddSegment:
        require(table.add_segment(message, descriptor));
        break;
      case ControlMessage::Kind::kDropSegment:
        synchronize_with_streams(queue);
        table.drop_segment(message.id);
        break;
      case ControlMessage::Kind::kAddKernel:
        table.add_kernel(message, std::move(descriptor));
        break;
      case ControlMessage::Kind::kAddModel:
        models.add(message.id, message.entry.data());
        break;
      case ControlMessage::Kind::kDropKernel:
        synchronize_with_streams(queue);
        models.drop(message.id);
        table.drop_kernel(message.id);
        break;
    }
  }
  // The supervisor has gone. Kernels may still be running, so exit without destroying anything that
  // they use.
  ::_exit(0);
}

std::vector<Path> files_of_models(const Arguments& arguments) {
  const auto& [libtorch, onnxruntime] = arguments.runtimes;
  std::vector<Path> files{arguments.models};
  if (!libtorch.empty()) {
    // Even on a CPU, a CUDA build of libtorch needs libraries from the packages beside its own.
    files.insert(files.end(), {torch_plugin(), libtorch, libtorch / "../../nvidia"});
  }
  if (!onnxruntime.empty()) {
    files.insert(files.end(), {onnx_plugin(), onnxruntime});
  }
  return files;
}

Status run(const Arguments& arguments) {
  report_fatal_signals();
  // Unbuffered output keeps what a kernel printed just before it crashed.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  // Offer this process to the out-of-memory killer first, since it is the cheapest one to lose.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  if (arguments.as_fork_server) {
    STOKER_TRY(load_torch(arguments.runtimes.libtorch, /*with_cuda=*/false));
    ::malloc_trim(0);
    run_fork_server();
  } else {
    // By default OpenMP's threads spin for milliseconds at each barrier. On busy cores that uses up
    // their share of the time, and keeps out the thread that they wait for. Models keep the
    // default, since they have hundreds of short parallel regions in a row.
    ::setenv("GOMP_SPINCOUNT", "3000", /*replace=*/0);
  }
  STOKER_ASSIGN(const StokerBackend* backend, load_backend(arguments.backend));
  StokerDevice* device = nullptr;
  STOKER_TRY(invoke(backend->open_device, arguments.ordinal, &device));
  STOKER_TRY((backend->flags & STOKER_BACKEND_HAS_DRIVER) != 0
                 ? confine_driver(arguments.memory_limit)
                 : confine(arguments.memory_limit, files_of_models(arguments)));
  ResourceTable table(*backend, device);
  ModelTable models(
      table, arguments.runtimes,
      {arguments.backend == "cuda" ? dlpack::DeviceType::kCuda : dlpack::DeviceType::kCpu,
       static_cast<int32_t>(arguments.ordinal)});
  return serve(table, models);
}

}  // namespace
}  // namespace stoker::agent

int main(int argc, char** argv) {
  using namespace stoker;
  if (argc < 8 || argv[1] != std::to_string(agent::kControlVersion)) {
    std::fputs("stoker-executor is run only by a stoker-agent of the same release\n", stderr);
    return 2;
  }
  agent::require(agent::run({argv[2],
                             static_cast<uint32_t>(std::strtoul(argv[3], nullptr, 10)),
                             Bytes{std::strtoull(argv[4], nullptr, 10)},
                             argv[5],
                             {argv[6], argv[7]},
                             argc > 8}));
}
