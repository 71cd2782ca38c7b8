#include "device_agent/supervisor/kernel_store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/text.h"
#include "services/rpc/message.h"

namespace stoker::agent {
namespace {

Result<Fd> sealed_copy(std::string_view bytes) {
  Fd copy(::memfd_create("stoker-kernel", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!copy) {
    return fail_errno("cannot keep a kernel's binary");
  }
  STOKER_TRY(write_all(copy.get(), bytes_of(bytes)));
  if (::fcntl(copy.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE) != 0) {
    return fail_errno("cannot seal a kernel's binary");
  }
  return copy;
}

}  // namespace

Result<const KernelStore::Kernel*> KernelStore::add(
    schema::AgentAddKernel::Request::Reader request) {
  const std::string_view binary = rpc::view(request.getBinary());
  const std::string_view entry = rpc::view(request.getEntry());
  ControlMessage message{.kind = ControlMessage::Kind::kAddKernel,
                         .bytes = binary.size(),
                         .parameter_count = request.getParameters().size()};
  if (binary.empty() || entry.empty() || entry.size() >= message.entry.size() ||
      request.getName().size() >= message.entry.size() ||
      message.parameter_count > kMaxParameters) {
    return fail(Code::kInvalidArgument,
                "a kernel needs a binary, a name of 1 to {} bytes and at most {} parameters",
                message.entry.size() - 1, kMaxParameters);
  }
  if (kernels_.size() == kMaxKernels || size_ + Bytes{binary.size()} > kMaxSize) {
    return fail(Code::kOverloaded,
                "a client can hold {} kernels or {} of them, and this one has {} in {}; drop some",
                kMaxKernels, kMaxSize, kernels_.size(), size_);
  }
  entry.copy(message.entry.data(), entry.size());
  for (uint32_t i = 0; i < message.parameter_count; ++i) {
    const auto parameter = request.getParameters()[i];
    message.parameters[i] = {static_cast<uint32_t>(parameter.getKind()), parameter.getBytes()};
  }
  STOKER_ASSIGN(Fd copy, sealed_copy(binary));
  message.id = handles_.next();
  size_ += Bytes{binary.size()};
  return &(kernels_[message.id] = {printable(rpc::view(request.getName())), message,
                                   std::make_shared<const Fd>(std::move(copy)), nullptr,
                                   request.getHasLines()});
}

Result<const KernelStore::Kernel*> KernelStore::add_model(std::string_view name,
                                                          const Path& parent) {
  if (kernels_.size() == kMaxKernels) {
    return fail(Code::kOverloaded, "a client can hold {} kernels and models; drop some",
                kMaxKernels);
  }
  STOKER_ASSIGN(auto folder, TemporaryDirectory::create(parent));
  ControlMessage message{.kind = ControlMessage::Kind::kAddModel, .id = handles_.next()};
  folder.path().native().copy(message.entry.data(), message.entry.size() - 1);
  return &(kernels_[message.id] = {printable(name.substr(0, message.entry.size())), message,
                                   nullptr, std::make_unique<StoredModel>(std::move(folder))});
}

Result<StoredModel*> KernelStore::find_model(uint64_t handle) const {
  const auto found = kernels_.find(handle);
  if (found == kernels_.end() || !found->second.model) {
    return handles_.refuse("model", handle);
  }
  return found->second.model.get();
}

Status KernelStore::append_to_model(uint64_t handle, std::string_view file, ByteView bytes) {
  STOKER_ASSIGN(StoredModel* const model, find_model(handle));
  if (models_size_ + Bytes{bytes.size()} > StoredModel::kMaxSize) {
    return fail(
        Code::kOverloaded,
        "a client's models can have {} of code; `stoker model build` keeps weights out of it",
        StoredModel::kMaxSize);
  }
  models_size_ -= model->size();
  Status appended = model->append(file, bytes);
  models_size_ += model->size();
  return appended;
}

std::optional<std::string> KernelStore::read_binary_with_lines(uint64_t inode) const {
  for (const auto& [handle, kernel] : kernels_) {
    struct stat file{};
    if (kernel.has_lines && ::fstat(kernel.binary->get(), &file) == 0 && file.st_ino == inode) {
      std::string bytes(kernel.message.bytes, '\0');
      if (::pread(kernel.binary->get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes)) {
        return bytes;
      }
    }
  }
  return std::nullopt;
}

Result<KernelStore::Kernel> KernelStore::remove(uint64_t handle) {
  auto removed = kernels_.extract(handle);
  if (!removed) {
    return handles_.refuse("kernel", handle);
  }
  Kernel& kernel = removed.mapped();
  size_ -= Bytes{kernel.message.bytes};
  models_size_ -= kernel.model ? kernel.model->size() : Bytes{};
  return std::move(kernel);
}

}  // namespace stoker::agent
