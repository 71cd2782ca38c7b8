#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"

namespace stoker::cache {

/// The memfd that came with a request. It is only ever copied from and to, never mapped, since the
/// client can change it at any moment.
class ClientMemory {
 public:
  /// Empty if there are no descriptors. `InvalidArgument` for anything but one size-sealed memfd.
  static Result<std::optional<ClientMemory>> from(std::vector<Fd> descriptors);

  Bytes size() const { return size_; }
  Result<std::string> read(std::uint64_t offset, Bytes size) const;
  Status write(std::uint64_t offset, std::string_view bytes) const;

 private:
  ClientMemory(Fd descriptor, Bytes size) : descriptor_(std::move(descriptor)), size_(size) {}

  Fd descriptor_;
  Bytes size_;
};

}  // namespace stoker::cache
