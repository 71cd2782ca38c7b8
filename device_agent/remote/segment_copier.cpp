#include "device_agent/remote/segment_copier.h"

#include "common/catching.h"

namespace stoker::agent {

using schema::AgentRead;
using schema::AgentWrite;

template <class Method, class Copy>
Status SegmentCopier::start(const Segment& segment, const rpc::Call<Method>& call, Copy copy) {
  const uint64_t size = segment.memory.size.count;
  const uint64_t offset = call.request().getRange().getOffset();
  const uint64_t bytes = call.request().getRange().getBytes();
  if (offset > size || bytes > std::min(size - offset, kMaxCopyBytes)) {
    return fail(Code::kInvalidArgument,
                "cannot copy {} bytes at {} in a segment of {}; a copy takes at most {}", bytes,
                offset, size, Bytes{kMaxCopyBytes});
  }
  // The client may free the segment before the worker gets to it, so the worker has its own
  // descriptor.
  STOKER_ASSIGN(Fd descriptor, duplicate(segment.memory.descriptor.get()));
  const auto run = [=, this, held = std::make_shared<Fd>(std::move(descriptor)),
                    kind = segment.device.info().memory_kind, uuid = segment.device.uuid(),
                    read_only = segment.read_only]() -> Result<typename rpc::Call<Method>::Reply> {
    std::unique_ptr<MemoryPort>& port = ports_[uuid];
    if (!port) {
      STOKER_ASSIGN(port, open_memory_port(kind, uuid));
    }
    STOKER_ASSIGN(const Mapping mapping, port->map(0, *held, size, read_only));
    typename rpc::Call<Method>::Reply reply;
    STOKER_TRY(copy(*port, std::span(mapping.get() + offset, bytes), reply));
    return reply;
  };
  worker_.submit([call, run] { call.finish(catching(run)); });
  return {};
}

Status SegmentCopier::write(const Segment& segment, const rpc::Call<AgentWrite>& call) {
  const std::string_view data = rpc::view(call.request().getData());
  if (segment.read_only) {
    return fail(Code::kInvalidArgument, "an attached tensor is read-only");
  }
  if (!data.empty() && data.size() != call.request().getRange().getBytes()) {
    return fail(Code::kInvalidArgument, "the data of a write must fill its range");
  }
  return start(segment, call, [data](MemoryPort& port, std::span<std::byte> to, auto&) -> Status {
    if (data.empty()) {
      return port.zero(to);
    }
    const int64_t count = std::ssize(data);
    const dlpack::Tensor bytes{.data = const_cast<char*>(data.data()),
                               .ndim = 1,
                               .dtype = dlpack::data_type_of<uint8_t>(),
                               .shape = &count};
    STOKER_ASSIGN(const StridedView from, StridedView::of(bytes, 0));
    return port.write(from, to.data());
  });
}

Status SegmentCopier::read(const Segment& segment, const rpc::Call<AgentRead>& call) {
  return start(segment, call, [](MemoryPort& port, std::span<std::byte> from, auto& reply) {
    auto data = reply->initData(from.size());
    return port.read(from.data(), std::as_writable_bytes(std::span(data.begin(), data.size())));
  });
}

}  // namespace stoker::agent
