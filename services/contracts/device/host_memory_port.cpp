#include <sys/mman.h>

#include <algorithm>
#include <functional>

#include "services/contracts/device/memory_port.h"

namespace stoker::agent {
namespace {

class HostMemoryPort final : public MemoryPort {
 public:
  dlpack::Device device() const override { return {}; }

  Result<Mapping> map(uint64_t /*id*/, const Fd& segment, uint64_t bytes, bool read_only) override {
    // Read-only memory is mapped writable but private, because PyTorch ignores DLPack's read-only
    // flag. A write through it then neither crashes this process nor reaches another.
    void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                           read_only ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED, segment.get(), 0);
    if (address == MAP_FAILED) {
      return fail_errno("cannot map {} of the agent's memory", Bytes{bytes});
    }
    return Mapping(static_cast<std::byte*>(address),
                   [bytes](std::byte* start) { ::munmap(start, bytes); });
  }

  Status write(const StridedView& source, std::byte* destination) override {
    if (!source.on_host()) {
      return fail(Code::kInvalidArgument,
                  "{} is in the memory of DLPack device type {}; copy it to the host first",
                  source.layout().describe(), static_cast<int>(source.device().device_type));
    }
    const ByteView span = source.span();
    if (std::less{}(span.data(), destination + source.layout().bytes) &&
        std::less<const std::byte*>{}(destination, span.data() + span.size())) {
      const std::vector<std::byte> copy(span.begin(), span.end());
      source.gather(copy.data(), destination);
    } else {
      source.gather(span.data(), destination);
    }
    return {};
  }

  Status read(const std::byte* source, std::span<std::byte> host) override {
    std::copy_n(source, host.size(), host.data());
    return {};
  }

  Status zero(std::span<std::byte> memory) override {
    std::ranges::fill(memory, std::byte{});
    return {};
  }
};

}  // namespace

std::unique_ptr<MemoryPort> host_memory_port() { return std::make_unique<HostMemoryPort>(); }

}  // namespace stoker::agent
