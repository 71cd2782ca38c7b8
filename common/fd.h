#pragma once

#include <string>
#include <utility>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/result.h"

namespace stoker {

/// Owns a file descriptor. Every one that Stoker opens is close-on-exec.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int descriptor) : descriptor_(descriptor) {}
  Fd(Fd&& other) noexcept : descriptor_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  int get() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }
  int release() { return std::exchange(descriptor_, -1); }
  void reset(int descriptor = -1);

 private:
  int descriptor_ = -1;
};

Result<Fd> duplicate(int descriptor);

struct Pipe {
  Fd read;
  Fd write;
};
Result<Pipe> make_pipe();

/// Waits until the descriptor is readable or hung up. Returns false if the deadline came first.
bool wait_readable(int descriptor, Deadline deadline);
/// Writes every byte, continuing after short writes and signals.
Status write_all(int descriptor, ByteView bytes);

}  // namespace stoker
