#include "cache_service/requests/client_memory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace stoker::cache {

Result<std::optional<ClientMemory>> ClientMemory::from(std::vector<Fd> descriptors) {
  if (descriptors.empty()) {
    return std::nullopt;
  }
  constexpr int kSizeSeals = F_SEAL_SHRINK | F_SEAL_GROW;
  const int seals = fcntl(descriptors.front().get(), F_GET_SEALS);
  struct stat info{};
  if (descriptors.size() > 1 || seals < 0 || (seals & kSizeSeals) != kSizeSeals ||
      fstat(descriptors.front().get(), &info) != 0) {
    return fail(Code::kInvalidArgument, "a cache request may carry only one size-sealed memfd");
  }
  return ClientMemory(std::move(descriptors.front()), {static_cast<std::uint64_t>(info.st_size)});
}

Result<std::string> ClientMemory::read(std::uint64_t offset, Bytes size) const {
  if (offset > size_.count || size.count > size_.count - offset) {
    return fail(Code::kInvalidArgument, "a value lies outside the {} of memory sent with it",
                size_);
  }
  std::string bytes(size.count, '\0');
  if (pread(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)) !=
      std::ssize(bytes)) {
    return fail_errno("cannot read a value from the client's memory");
  }
  return bytes;
}

Status ClientMemory::write(std::uint64_t offset, std::string_view bytes) const {
  if (pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)) !=
      std::ssize(bytes)) {
    return fail_errno("cannot write a value to the client's memory");
  }
  return {};
}

}  // namespace stoker::cache
