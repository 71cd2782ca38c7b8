#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>

#include "compile_worker/sandbox/workspace.h"

namespace stoker::compile {

/// A source, parted after the `#include` lines that it starts with.
struct Preamble {
  std::string includes;
  /// The source with those lines left blank, so that the others keep their numbers.
  std::string rest;
};

Preamble split_preamble(std::string_view source);

struct PrecompiledHeader {
  Workspace workspace;
  /// The warnings of the headers in it, which no build that uses it would print.
  std::string log;
};

/// The few most recently used precompiled headers of one compiler. One costs more than a plain
/// build, so it is made when a second build could use it. Thread-safe.
class PrecompiledHeaders {
 public:
  using Header = std::shared_ptr<const PrecompiledHeader>;

  /// Counts as a first build, so that the next `get` makes the header.
  void expect(const Digest& id);

  /// Null if the build should do without. Waits while another thread is making the same one.
  Header get(const Digest& id, const std::stop_token& stop,
             const std::function<Result<PrecompiledHeader>()>& make);

 private:
  enum class State : std::uint8_t { kSeen, kMaking, kDone };
  struct Slot {
    Digest id;
    State state = State::kSeen;
    Header header;
  };

  /// Makes the key's slot the first. False if it is new.
  bool touch(const Digest& id);
  void trim();

  std::mutex mutex_;
  std::condition_variable_any done_;
  std::list<std::shared_ptr<Slot>> slots_;  ///< The most recently used first.
};

}  // namespace stoker::compile
