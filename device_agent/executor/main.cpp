// stoker-executor: the disposable process in which one client's kernels run. Only stoker-agent
// starts it, as `stoker-executor VERSION BACK_END ORDINAL MEMORY_LIMIT`.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "common/shared_memory.h"
#include "device_agent/executor/confinement.h"
#include "device_agent/executor/last_words.h"
#include "device_agent/executor/stream_runner.h"

namespace stoker::agent {
namespace {

/// A resource is dropped only after its last launch has completed, but word of that comes by way of
/// other processes. Reading it here orders this thread after those launches.
void see_completions(const SharedMemory& queue) {
  if (queue.data() != nullptr) {
    for (const Ring& ring : reinterpret_cast<const LaunchQueue*>(queue.data())->rings) {
      (void)ring.completed.load();
    }
  }
}

Status serve(ResourceTable& table) {
  SharedMemory queue;
  while (auto received = receive_order(kControlDescriptor)) {
    auto& [order, descriptor] = *received;
    switch (order.kind) {
      case Order::Kind::kBind: {
        STOKER_ASSIGN(queue,
                      SharedMemory::map(std::move(descriptor), SharedMemory::Access::kReadWrite));
        queue.close_descriptor();
        break;
      }
      case Order::Kind::kStartStream:
        std::thread([&table, shared = queue.data(), index = static_cast<uint32_t>(order.id)] {
          StreamRunner(*reinterpret_cast<LaunchQueue*>(shared), index, table).run();
        }).detach();
        break;
      case Order::Kind::kAddSegment:
        require(table.add_segment(order, descriptor));
        break;
      case Order::Kind::kDropSegment:
        see_completions(queue);
        table.drop_segment(order.id);
        break;
      case Order::Kind::kAddKernel:
        table.add_kernel(order, std::move(descriptor));
        break;
      case Order::Kind::kDropKernel:
        see_completions(queue);
        table.drop_kernel(order.id);
        break;
    }
  }
  // Kernels may still be running, so nothing is torn down.
  ::_exit(0);
}

Status run(const std::string& source, uint32_t ordinal, Bytes memory_limit) {
  report_fatal_signals();
  // What a kernel printed must not be lost with it.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  // Of all the processes on the host, this one is the cheapest to lose.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  STOKER_ASSIGN(const StokerBackend* backend, load_backend(source));
  StokerDevice* device = nullptr;
  STOKER_TRY(invoke(backend->open_device, ordinal, &device));
  STOKER_TRY((backend->flags & STOKER_BACKEND_HAS_DRIVER) != 0 ? confine_driver(memory_limit)
                                                               : confine(memory_limit));
  ResourceTable table(*backend, device);
  return serve(table);
}

}  // namespace
}  // namespace stoker::agent

int main(int argc, char** argv) {
  using namespace stoker;
  if (argc != 5 || argv[1] != std::to_string(agent::kControlVersion)) {
    std::fputs("stoker-executor is run only by a stoker-agent of the same release\n", stderr);
    return 2;
  }
  agent::require(agent::run(argv[2], static_cast<uint32_t>(std::strtoul(argv[3], nullptr, 10)),
                            Bytes{std::strtoull(argv[4], nullptr, 10)}));
}
