#include "services/client/device/remote_memory_port.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace stoker::agent {
namespace {

class RemoteMemoryPort final : public MemoryPort {
 public:
  explicit RemoteMemoryPort(std::shared_ptr<AgentSession> session) : session_(std::move(session)) {}

  dlpack::Device device() const override { return {dlpack::DeviceType::kExtension, 0}; }

  Result<Mapping> map(uint64_t id, const Fd& /*segment*/, uint64_t bytes,
                      bool /*read_only*/) override {
    void* address = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) {
      return fail_errno("cannot reserve addresses for {} of the agent's memory", Bytes{bytes});
    }
    Mapping mapping(static_cast<std::byte*>(address),
                    [bytes](std::byte* start) { ::munmap(start, bytes); });
    const std::scoped_lock lock(mutex_);
    std::erase_if(segments_, [](const auto& entry) { return entry.second.mapping.expired(); });
    segments_[reinterpret_cast<uintptr_t>(address)] = {id, bytes, mapping};
    return mapping;
  }

  Status write(const StridedView& source, std::byte* destination) override {
    std::vector<std::byte> fetched;
    const std::byte* from = source.span().data();
    if (source.device() == device()) {
      fetched.resize(source.span().size());
      STOKER_TRY(read(from, fetched));
      from = fetched.data();
    } else if (!source.on_host()) {
      return fail(Code::kInvalidArgument,
                  "{} can reach another host only from this one's memory; copy it there first",
                  source.layout().describe());
    }
    std::vector<std::byte> gathered;
    if (!source.dense()) {
      gathered.resize(source.layout().bytes);
      source.gather(from, gathered.data());
      from = gathered.data();
    }
    return in_pieces<schema::AgentWrite>(
        {destination, source.layout().bytes}, [&](auto& request, uint64_t done, uint64_t bytes) {
          request->setData(rpc::data(ByteView(from + done, bytes)));
          return session_->call<schema::AgentWrite>(request);
        });
  }

  Status read(const std::byte* source, std::span<std::byte> host) override {
    return in_pieces<schema::AgentRead>(
        {source, host.size()}, [&](auto& request, uint64_t done, uint64_t bytes) -> Status {
          STOKER_ASSIGN(const auto reply, session_->call<schema::AgentRead>(request));
          const ByteView data = bytes_of(rpc::view(reply->getData()));
          if (data.size() != bytes) {
            return fail(Code::kInternal, "the agent sent {} bytes for {}", data.size(), bytes);
          }
          std::copy_n(data.data(), data.size(), host.data() + done);
          return {};
        });
  }

  Status zero(std::span<std::byte> memory) override {
    return in_pieces<schema::AgentWrite>(memory, [&](auto& request, uint64_t, uint64_t) {
      return session_->call<schema::AgentWrite>(request);
    });
  }

 private:
  struct Segment {
    uint64_t id = 0;
    uint64_t bytes = 0;
    std::weak_ptr<std::byte> mapping;
  };

  /// Returns the id of the segment that a range of addresses stands for, and the offset within it.
  Result<std::pair<uint64_t, uint64_t>> locate(ByteView range) {
    const auto address = reinterpret_cast<uintptr_t>(range.data());
    const std::scoped_lock lock(mutex_);
    if (const auto after = segments_.upper_bound(address); after != segments_.begin()) {
      const auto& [start, segment] = *std::prev(after);
      if (address - start + range.size() <= segment.bytes && !segment.mapping.expired()) {
        return std::pair(segment.id, address - start);
      }
    }
    return fail(Code::kInvalidArgument,
                "the view is in the memory of another device; copy it to the host first");
  }

  // Splits the range into requests of at most `kMaxCopyBytes`, and calls `exchange(request, bytes
  // done, bytes in this one)` to send each.
  template <class Method, class Exchange>
  Status in_pieces(ByteView range, const Exchange& exchange) {
    STOKER_TRY(session_->check());
    for (uint64_t done = 0; done < range.size(); done += kMaxCopyBytes) {
      const uint64_t bytes = std::min(range.size() - done, kMaxCopyBytes);
      STOKER_ASSIGN(const auto place, locate(range.subspan(done, bytes)));
      rpc::Request<Method> request;
      auto piece = request->initRange();
      piece.setSegment(place.first);
      piece.setOffset(place.second);
      piece.setBytes(bytes);
      STOKER_TRY(done == 0 ? Status() : rpc::check_interrupt());
      STOKER_TRY(exchange(request, done, bytes));
    }
    return {};
  }

  const std::shared_ptr<AgentSession> session_;
  std::mutex mutex_;
  std::map<uintptr_t, Segment> segments_;
};

}  // namespace

std::unique_ptr<MemoryPort> remote_memory_port(std::shared_ptr<AgentSession> session) {
  return std::make_unique<RemoteMemoryPort>(std::move(session));
}

}  // namespace stoker::agent
