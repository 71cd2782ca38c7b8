#include "services/contracts/device/cuda_memory_port.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>

#include "common/digest.h"
#include "services/contracts/device/cuda_context.h"

namespace stoker::agent {
namespace {

using cuda::driver;
using cuda::legacy_stream;

thread_local bool caller_orders_streams = false;

cuda::Address address_of(const std::byte* pointer) {
  return reinterpret_cast<cuda::Address>(pointer);
}

/// Returns the UUIDs of the GPUs that this process can see, in the order of their ordinals.
Result<std::vector<std::string>> visible_uuids() {
  STOKER_TRY(cuda::load_driver());
  int count = 0;
  STOKER_TRY(driver().cuDeviceGetCount(&count));
  std::vector<std::string> uuids;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    STOKER_ASSIGN(const cuda::DeviceId device, cuda::device_at(ordinal));
    cuda::Uuid bytes{};
    STOKER_TRY(driver().cuDeviceGetUuid_v2(&bytes, device));
    std::string& uuid = uuids.emplace_back(to_hex(std::as_bytes(std::span(bytes))));
    for (const std::size_t dash : {8, 13, 18, 23}) {
      uuid.insert(dash, "-");
    }
  }
  return uuids;
}

Result<std::unique_ptr<std::byte[]>> scratch_for(const StridedView& source, uint64_t size) {
  std::unique_ptr<std::byte[]> scratch(new (std::nothrow) std::byte[size]);
  if (!scratch) {
    return fail(Code::kOutOfMemory, "copying {} needs {} on the host, which has no room for it",
                source.layout().describe(), Bytes{size});
  }
  return scratch;
}

bool is_gpu(dlpack::Device device) {
  return device.device_type == dlpack::DeviceType::kCuda ||
         device.device_type == dlpack::DeviceType::kCudaManaged;
}

Status synchronize(const cuda::Context& context) {
  return context.enter([] { return driver().cuCtxSynchronize(); });
}

/// Every copy runs on the legacy default stream. That is the stream for which Stoker asks DLPack's
/// producers to have their data ready.
class CudaMemoryPort final : public MemoryPort {
 public:
  CudaMemoryPort(int ordinal, cuda::Context context) : ordinal_(ordinal), context_(context) {}

  dlpack::Device device() const override { return {dlpack::DeviceType::kCuda, ordinal_}; }

  Result<Mapping> map(uint64_t /*id*/, const Fd& segment, uint64_t bytes, bool read_only) override {
    const cuda::Access access = read_only ? cuda::Access::kRead : cuda::Access::kReadWrite;
    STOKER_ASSIGN(auto memory, cuda::MappedMemory::map(context_, segment.get(), bytes, access));
    auto* const start = reinterpret_cast<std::byte*>(memory->address());
    return Mapping(start, [mapped = memory.release(), owner = owner_](std::byte*) {
      if (::getpid() == owner) {
        delete mapped;
      }
    });
  }

  Status write(const StridedView& source, std::byte* destination) override {
    const uint64_t size = source.layout().bytes;
    if (size == 0) {
      return {};
    }
    STOKER_TRY(wait_for_borrowers());
    const cuda::Address to = address_of(destination);
    const cuda::Address from = address_of(source.span().data());
    if (source.device() == device() && source.dense() && (from + size <= to || to + size <= from)) {
      return complete(
          [&] { return driver().cuMemcpyDtoDAsync_v2(to, from, size, legacy_stream()); });
    }
    std::unique_ptr<std::byte[]> fetched;
    if (!source.on_host()) {
      STOKER_ASSIGN(fetched, fetch(source));
    }
    const std::byte* elements = fetched ? fetched.get() : source.span().data();
    std::unique_ptr<std::byte[]> dense;
    if (!source.dense()) {
      STOKER_ASSIGN(dense, scratch_for(source, size));
      source.gather(elements, dense.get());
    }
    return context_.upload(to, dense ? dense.get() : elements, size, legacy_stream());
  }

  Status read(const std::byte* source, std::span<std::byte> host) override {
    if (host.empty()) {
      return {};
    }
    STOKER_TRY(wait_for_borrowers());
    return context_.download(host.data(), address_of(source), host.size(), legacy_stream());
  }

  Status zero(std::span<std::byte> memory) override {
    if (memory.empty()) {
      return {};
    }
    STOKER_TRY(wait_for_borrowers());
    return complete([&] {
      return driver().cuMemsetD8Async(address_of(memory.data()), 0, memory.size(), legacy_stream());
    });
  }

  std::shared_ptr<const void> lend() override {
    if (caller_orders_streams) {
      return nullptr;
    }
    ++*loans_;
    return {nullptr, [loans = loans_, context = context_, owner = owner_](const void*) {
              if (::getpid() == owner) {
                std::ignore = synchronize(context);
              }
              --*loans;
            }};
  }

  Status wait_for_borrowers() override {
    // A borrower may have used any stream, so wait for the whole context.
    const bool must_wait = *loans_ != 0 && !caller_orders_streams && ::getpid() == owner_;
    return must_wait ? synchronize(context_) : Status();
  }

 private:
  template <class Enqueue>
  Status complete(const Enqueue& enqueue) const {
    return context_.enter([&]() -> Status {
      STOKER_TRY(enqueue());
      return driver().cuStreamSynchronize(legacy_stream());
    });
  }

  /// Copies the bytes that the view spans to the host, from whichever GPU holds them.
  Result<std::unique_ptr<std::byte[]>> fetch(const StridedView& source) const {
    const auto [type, ordinal] = source.device();
    if (!is_gpu(source.device())) {
      return fail(Code::kInvalidArgument,
                  "{} is in the memory of DLPack device type {}; copy it to the host first",
                  source.layout().describe(), static_cast<int>(type));
    }
    const auto home = ordinal == ordinal_ ? context_ : cuda::Context::retain(ordinal);
    if (!home) {
      return fail(Code::kInvalidArgument, "{} is on cuda:{}, which cannot be opened: {}",
                  source.layout().describe(), ordinal, home.error().message);
    }
    const ByteView span = source.span();
    STOKER_ASSIGN(auto copy, scratch_for(source, span.size()));
    STOKER_TRY(home->download(copy.get(), address_of(span.data()), span.size(), legacy_stream()));
    return copy;
  }

  const int ordinal_;
  const cuda::Context context_;
  /// The process that opened the port. A forked child cannot use CUDA, so it skips the cleanup.
  const pid_t owner_ = ::getpid();
  const std::shared_ptr<std::atomic<uint64_t>> loans_ = std::make_shared<std::atomic<uint64_t>>();
};

}  // namespace

Result<std::unique_ptr<MemoryPort>> cuda_memory_port(std::string_view uuid) {
  STOKER_ASSIGN(const auto uuids, visible_uuids());
  const auto found = std::ranges::find(uuids, uuid);
  if (found == uuids.end()) {
    return fail(Code::kUnavailable,
                "this process cannot see the GPU {}; add it to CUDA_VISIBLE_DEVICES", uuid);
  }
  const auto ordinal = static_cast<int>(found - uuids.begin());
  STOKER_ASSIGN(const auto context, cuda::Context::retain(ordinal));
  return std::unique_ptr<MemoryPort>(std::make_unique<CudaMemoryPort>(ordinal, context));
}

Status await_gpu_work(dlpack::Device device) {
  if (!is_gpu(device)) {
    return {};
  }
  STOKER_ASSIGN(const auto context, cuda::Context::retain(device.device_id));
  return synchronize(context);
}

void let_caller_order_streams(bool on) { caller_orders_streams = on; }

bool is_under_mps(std::string_view uuid) {
  const auto uuids = visible_uuids();
  if (!uuids) {
    return false;
  }
  const auto found = std::ranges::find(*uuids, uuid);
  const auto device = cuda::device_at(static_cast<int>(found - uuids->begin()));
  int shared = 0;
  return device &&
         driver().cuDeviceGetAttribute(&shared, cuda::DeviceAttribute::kIsUnderMps, *device) &&
         shared != 0;
}

Result<std::string> identify_cuda_device(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  std::size_t ordinal = 0;
  if (name != "cuda") {
    if (!name.starts_with(kPrefix)) {
      return std::string(name);
    }
    const auto [end, error] = std::from_chars(name.begin() + kPrefix.size(), name.end(), ordinal);
    if (error != std::errc() || end != name.end()) {
      return std::string(name);
    }
  }
  const auto uuids = visible_uuids();
  if (!uuids) {
    return std::string(name);
  }
  if (ordinal >= uuids->size()) {
    return fail(Code::kUnavailable, "there is no device {}; this process sees {} GPU{}", name,
                uuids->size(), uuids->size() == 1 ? "" : "s");
  }
  return fmt::format("cuda:{}", (*uuids)[ordinal]);
}

}  // namespace stoker::agent
