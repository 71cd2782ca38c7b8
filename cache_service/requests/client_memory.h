#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"

namespace stoker::cache {

/// The shared memory (a memfd) that a client attaches to a request to carry large values. The
/// client can change it at any moment, so it is never mapped here: a value is copied out before it
/// is checked. Owns the descriptor. Thread-safe.
class ClientMemory {
 public:
  /// Takes a request's descriptors, and returns nothing if there are none. `InvalidArgument` unless
  /// there is exactly one, and it is a memfd whose size is sealed.
  static Result<std::optional<ClientMemory>> from(std::vector<Fd> descriptors);

  Bytes size() const { return size_; }
  /// Copies bytes out. `InvalidArgument` if the range is not inside the memory.
  Result<std::string> read(std::uint64_t offset, Bytes size) const;
  /// Copies bytes in. Fails if they do not fit.
  Status write(std::uint64_t offset, std::string_view bytes) const;

 private:
  ClientMemory(Fd descriptor, Bytes size) : descriptor_(std::move(descriptor)), size_(size) {}

  Fd descriptor_;
  Bytes size_;
};

}  // namespace stoker::cache
