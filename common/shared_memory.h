#pragma once

#include <cstdint>
#include <span>

#include "common/bytes.h"
#include "common/fd.h"
#include "common/result.h"

namespace stoker {

/// Owns a mapped memfd whose size is sealed, so that no peer can shrink it and cause SIGBUS here.
/// The memory lives until its last descriptor and mapping, in any process, are gone. The kernel
/// allocates each page when it is first touched, which is slow, so call `populate` ahead of use.
class SharedMemory {
 public:
  enum class Access : std::uint8_t { kRead, kReadWrite };

  /// Makes zeroed, writable memory, whose size may be zero. `name` shows in /proc.
  static Result<SharedMemory> create(const char* name, Bytes size);
  /// Maps all of a peer's memfd. `InvalidArgument` unless its size is sealed.
  static Result<SharedMemory> map(Fd fd, Access access);

  SharedMemory() = default;
  SharedMemory(SharedMemory&& other) noexcept;
  SharedMemory& operator=(SharedMemory&& other) noexcept;
  ~SharedMemory();

  std::byte* data() const { return mapping_.data(); }
  std::span<std::byte> bytes() const { return mapping_; }
  Bytes size() const { return {mapping_.size()}; }
  int descriptor() const { return fd_.get(); }
  /// Closes the descriptor and keeps the mapping. It suits a holder that will never pass the memory
  /// on.
  void close_descriptor() { fd_.reset(); }

  /// Allocates every page and enters it in this process's page tables. Contents do not change.
  Status populate() const;
  /// Keeps the pages out of swap. The error names the memlock limit if that is what refused.
  Status lock() const;

 private:
  Fd fd_;
  std::span<std::byte> mapping_;
  Access access_ = Access::kRead;
};

}  // namespace stoker
