#include <bit>
#include <thread>

#include "services/client/device/handles.h"
#include "services/contracts/device/arena_plan.h"

namespace stoker {
namespace {

using agent::Layout;
using agent::Submitter;

/// A tensor lent through DLPack, with everything that its description points to.
struct Loan {
  dlpack::ManagedTensorVersioned managed;
  std::shared_ptr<const void> memory;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  /// It is declared last so that it is destroyed first: that waits for the borrower's work before
  /// the memory is freed.
  std::shared_ptr<const void> borrower{};
};

Status prepare_to_write(const Tensor::Impl& tensor) {
  if (tensor.buffer->read_only) {
    return fail(Code::kInvalidArgument, "an attached tensor is read-only; write to a copy of it");
  }
  STOKER_TRY(tensor.device->drain(Submitter::Wait::kYes));
  return {};
}

}  // namespace

Result<Tensor> agent::allocate_tensor(const std::shared_ptr<Device::Impl>& device, Layout layout,
                                      std::string_view label) {
  const bool busy = device->submitter->retire();
  auto buffer = device->memory->allocate(layout.bytes, label);
  if (!buffer && buffer.error().code == Code::kOutOfMemory) {
    // The agent has released its cached segments, but their memory is not free until this process
    // unmaps them too, which this call does.
    STOKER_TRY(device->memory->empty_cache());
    if (busy) {
      // Queued launches may hold the last references to buffers, so let them finish.
      STOKER_TRY(device->drain(Submitter::Wait::kYes));
      buffer = device->memory->allocate(layout.bytes, label);
    }
  }
  // A GPU's memory is free only once every process has unmapped it. The executor does that
  // asynchronously, so give it a few chances.
  for (auto pause = 10ms; device->info.target != "cpu" && pause < 1s && !buffer &&
                          buffer.error().code == Code::kOutOfMemory;
       pause *= 4) {
    std::this_thread::sleep_for(pause);
    buffer = device->memory->allocate(layout.bytes, label);
  }
  STOKER_TRY(buffer);
  return Tensor(std::make_shared<const Tensor::Impl>(
      Tensor::Impl{device, *std::move(buffer), 0, std::move(layout)}));
}

dlpack::DataType Tensor::dtype() const { return impl_->layout.dtype; }
std::span<const int64_t> Tensor::shape() const { return impl_->layout.shape; }
uint64_t Tensor::size_bytes() const { return impl_->layout.bytes; }
bool Tensor::read_only() const { return impl_->buffer->read_only; }

dlpack::Tensor Tensor::describe() const {
  return {.data = impl_->data(),
          .device = impl_->device->memory->port().device(),
          .ndim = static_cast<int32_t>(shape().size()),
          .dtype = dtype(),
          .shape = shape().data()};
}

Result<Tensor> Tensor::view(dlpack::DataType dtype, std::vector<int64_t> shape,
                            uint64_t byte_offset) const {
  STOKER_ASSIGN(Layout layout, Layout::of(dtype, std::move(shape)));
  if (byte_offset > size_bytes() || layout.bytes > size_bytes() - byte_offset) {
    return fail(Code::kInvalidArgument, "{} at byte {} does not fit in {}", layout.describe(),
                byte_offset, impl_->layout.describe());
  }
  const uint64_t offset = impl_->offset + byte_offset;
  if (const unsigned alignment = std::bit_ceil(dtype.bits / 8U); offset % alignment != 0) {
    return fail(Code::kInvalidArgument, "{} must start at a multiple of {} bytes, not at {}",
                layout.describe(), alignment, offset);
  }
  return Tensor(
      std::make_shared<const Impl>(Impl{impl_->device, impl_->buffer, offset, std::move(layout)}));
}

Status Tensor::copy_from(const dlpack::Tensor& source, uint64_t dlpack_flags) const {
  STOKER_ASSIGN(const auto from, agent::StridedView::of(source, dlpack_flags));
  if (from.layout() != impl_->layout) {
    return fail(Code::kInvalidArgument, "cannot copy {} into {}", from.layout().describe(),
                impl_->layout.describe());
  }
  STOKER_TRY(prepare_to_write(*impl_));
  if (from.dense() && from.span().data() == impl_->data()) {
    return {};
  }
  return impl_->device->memory->port().write(from, impl_->data());
}

Status Tensor::copy_to(std::span<std::byte> destination) const {
  if (destination.size() != size_bytes()) {
    return fail(Code::kInvalidArgument, "{} takes {} bytes, and the destination has {}",
                impl_->layout.describe(), size_bytes(), destination.size());
  }
  STOKER_TRY(impl_->device->drain(Submitter::Wait::kYes));
  return impl_->device->memory->port().read(impl_->data(), destination);
}

Status Tensor::zero() const {
  STOKER_TRY(prepare_to_write(*impl_));
  return impl_->device->memory->port().zero({impl_->data(), size_bytes()});
}

Result<dlpack::ManagedTensorVersioned*> Tensor::to_dlpack(Export what) const {
  if (impl_->device->info.remote) {
    what = Export::kCopyOnHost;
  }
  STOKER_TRY(impl_->device->drain(Submitter::Wait::kYes));
  auto loan =
      std::make_unique<Loan>(Loan{{}, impl_->buffer, impl_->layout.shape, impl_->layout.shape});
  dlpack::Tensor& lent = loan->managed.dl_tensor = describe();
  if (what == Export::kCopy) {
    STOKER_ASSIGN(const Tensor copy, Device(impl_->device).tensor(lent));
    loan->memory = copy.impl_->buffer;
    lent.data = copy.impl_->data();
  } else if (what == Export::kCopyOnHost) {
    constexpr std::align_val_t kAlignment{agent::kBufferAlignment};
    const std::shared_ptr<void> copy(::operator new(size_bytes(), kAlignment, std::nothrow),
                                     [](void* bytes) { ::operator delete(bytes, kAlignment); });
    if (!copy) {
      return fail(Code::kOutOfMemory, "no room on the host for {}", impl_->layout.describe());
    }
    STOKER_TRY(copy_to({static_cast<std::byte*>(copy.get()), size_bytes()}));
    loan->memory = copy;
    lent.data = copy.get();
    lent.device = {};
  }
  if (what != Export::kCopyOnHost) {
    loan->borrower = impl_->device->memory->port().lend();
  }
  int64_t stride = 1;
  for (std::size_t i = loan->shape.size(); i-- > 0;) {
    loan->strides[i] = stride;
    stride *= std::max<int64_t>(loan->shape[i], 1);
  }
  lent.shape = loan->shape.data();
  lent.strides = loan->strides.data();
  loan->managed.flags = what != Export::kSame ? dlpack::kFlagCopied
                        : read_only()         ? dlpack::kFlagReadOnly
                                              : 0;
  loan->managed.manager_ctx = loan.get();
  loan->managed.deleter = [](dlpack::ManagedTensorVersioned* managed) {
    delete static_cast<Loan*>(managed->manager_ctx);
  };
  return &loan.release()->managed;
}

}  // namespace stoker
