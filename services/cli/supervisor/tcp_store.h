#pragma once

#include <cstdint>
#include <string>

#include "common/fd.h"

namespace stoker::cli {

/// A client of PyTorch's TCPStore, with the three operations that `stoker run` needs. It saves the
/// supervisor from loading libtorch. Calls wait for as long as the store takes. Not thread-safe.
class TcpStore {
 public:
  static Result<TcpStore> connect(const std::string& host, int port);

  /// Adds to a counter, which starts at 0, and returns its new value.
  Result<std::int64_t> add(const std::string& key, std::int64_t amount);
  Status append(const std::string& key, const std::string& text);
  /// Returns the key's value, or an empty text if it has none. It does not wait for one.
  Result<std::string> get(const std::string& key);

 private:
  explicit TcpStore(Fd socket) : socket_(std::move(socket)) {}
  Status send(const std::string& request);
  Status receive(void* into, std::size_t size);

  Fd socket_;
};

}  // namespace stoker::cli
