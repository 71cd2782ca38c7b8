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

/// A source, split after the `#include <...>` lines that it starts with.
struct Preamble {
  /// Those lines, which are what can be precompiled.
  std::string includes;
  /// The source with those lines left blank, so that the other lines keep their numbers.
  std::string rest;
};

/// The preamble ends at the first line that is not such an include, a `//` comment or blank, since
/// anything else could change what a later header means.
Preamble split_preamble(std::string_view source);

struct PrecompiledHeader {
  /// The directory that holds the precompiled file.
  Workspace workspace;
  /// The warnings that the headers gave. GCC does not repeat them, so they are added to the log of
  /// each build that uses this.
  std::string log;
};

/// Keeps the few most recently used precompiled headers of one compiler. Making one takes longer
/// than a plain build, so it is made only when a second build asks for the same one. Each is
/// identified by a digest of all that went into it. Thread-safe.
class PrecompiledHeaders {
 public:
  using Header = std::shared_ptr<const PrecompiledHeader>;

  /// Counts as the first request for a header, so that the next `get` makes it.
  void expect(const Digest& id);

  /// Returns the header, calling `make` if it is time to make it, or waiting while another thread
  /// does. Returns null if the build should do without: on the first request, if it could not be
  /// made, or if `stop` is requested.
  Header get(const Digest& id, const std::stop_token& stop,
             const std::function<Result<PrecompiledHeader>()>& make);

 private:
  /// `kSeen` means asked for but not made. `kDone` with no header means that making it failed.
  enum class State : std::uint8_t { kSeen, kMaking, kDone };
  struct Entry {
    Digest id;
    State state = State::kSeen;
    Header header;
  };

  /// Moves the id's entry to the front, adding one if need be. Returns whether it existed.
  bool touch(const Digest& id);
  void trim();

  std::mutex mutex_;
  std::condition_variable_any done_;
  /// The entries, most recently used first.
  std::list<std::shared_ptr<Entry>> entries_;
};

}  // namespace stoker::compile
