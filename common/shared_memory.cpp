#include "common/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

namespace stoker {

Result<SharedMemory> SharedMemory::create(const char* name, Bytes size) {
  Fd fd(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ::ftruncate(fd.get(), static_cast<off_t>(size.count)) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return fail_errno("cannot create {} of shared memory", size);
  }
  return map(std::move(fd), Access::kReadWrite);
}

Result<SharedMemory> SharedMemory::map(Fd fd, Access access) {
  struct stat status{};
  const int seals = ::fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(fd.get(), &status) != 0) {
    return fail(Code::kInvalidArgument, "the descriptor is not shared memory of a sealed size");
  }
  SharedMemory memory;
  if (const auto size = static_cast<std::size_t>(status.st_size); size > 0) {
    const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
    void* address = ::mmap(nullptr, size, protection, MAP_SHARED, fd.get(), 0);
    if (address == MAP_FAILED) {
      return fail_errno("cannot map {} of shared memory", Bytes{size});
    }
    memory.mapping_ = {static_cast<std::byte*>(address), size};
  }
  memory.fd_ = std::move(fd);
  memory.access_ = access;
  return memory;
}

SharedMemory::SharedMemory(SharedMemory&& other) noexcept { *this = std::move(other); }

SharedMemory& SharedMemory::operator=(SharedMemory&& other) noexcept {
  if (this != &other) {
    if (!mapping_.empty()) {
      ::munmap(mapping_.data(), mapping_.size());
    }
    fd_ = std::move(other.fd_);
    mapping_ = std::exchange(other.mapping_, {});
    access_ = other.access_;
  }
  return *this;
}

SharedMemory::~SharedMemory() {
  if (!mapping_.empty()) {
    ::munmap(mapping_.data(), mapping_.size());
  }
}

Status SharedMemory::populate() const {
  // This works in pieces, because madvise holds a lock that stalls every mmap elsewhere in the
  // process.
  constexpr std::size_t kPiece = mebibytes(16).count;
  const int advice = access_ == Access::kRead ? MADV_POPULATE_READ : MADV_POPULATE_WRITE;
  for (std::size_t done = 0; done < mapping_.size(); done += kPiece) {
    if (TEMP_FAILURE_RETRY(
            ::madvise(data() + done, std::min(kPiece, mapping_.size() - done), advice)) != 0) {
      // Linux before 5.14 lacks the advice; there the pages come on first touch.
      return errno == EINVAL
                 ? Status()
                 : fail(Code::kOutOfMemory, "cannot allocate {} of shared memory", size());
    }
  }
  return {};
}

Status SharedMemory::lock() const {
  // Sanitizers make mlock do nothing, and leave mlock2 alone.
  if (::mlock2(mapping_.data(), mapping_.size(), 0) == 0) {
    return {};
  }
  Error refusal = fail_errno("cannot lock {} of memory", size());
  if (rlimit limit{}; ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    refusal.message = fmt::format("cannot lock {} of memory: the memlock limit is {} (ulimit -l)",
                                  size(), Bytes{limit.rlim_cur});
  }
  return refusal;
}

}  // namespace stoker
