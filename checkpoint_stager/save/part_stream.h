#pragma once

#include <functional>

#include "common/fd.h"

namespace stoker::checkpoint {

/// The socket through which a rank sends its file when no memory was found for a slot. One thread
/// reads it, and any may call `hang_up`. Destroying it tells the rank that the write has ended.
class PartStream {
 public:
  using IndexWatcher = std::function<void(const std::string& index)>;

  /// `patience` is how long the rank may send nothing. `on_index` runs on the thread that reads.
  PartStream(Fd socket, Bytes size, Duration patience, IndexWatcher on_index)
      : socket_(std::move(socket)),
        size_(size),
        patience_(patience),
        on_index_(std::move(on_index)) {}

  [[nodiscard]] Bytes size() const { return size_; }
  /// Fills all of `into` with the file's next bytes.
  Status read(std::span<std::byte> into);
  /// The index follows the file.
  Result<std::string> read_index();
  /// Tells the rank that its part is durable.
  void acknowledge() const;
  /// For a rank that has died, since a child that it forked may keep its end open. What it had sent
  /// can still be read.
  void hang_up() const;

 private:
  const Fd socket_;
  const Bytes size_;
  const Duration patience_;
  const IndexWatcher on_index_;
};

}  // namespace stoker::checkpoint
