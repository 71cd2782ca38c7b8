#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "stoker/result.h"
#include "stoker/stack.h"

namespace stoker {

namespace compile {
class Builder;
}

/// Queued builds of a higher priority all start before any of a lower one.
enum class BuildPriority : std::uint8_t { kLow, kNormal, kHigh };

struct BuildRequest {
  /// The source file. If `source` is given, this is only its name in diagnostics, such as
  /// "scale.cpp".
  std::string path = "kernel.cpp";
  /// Source text. When absent, `path` is read.
  std::optional<std::string> source{};
  /// "cpu": a shared object for this host's instruction set. "sm_90" and the like: a cubin.
  /// "compute_90": PTX. Several of the latter two, joined by commas: a bundle (`select_image`).
  /// "vulkan": SPIR-V, from a GLSL compute shader.
  std::string target = "cpu";
  /// Compiler flags, one word each. For "cpu" they follow, and so override,
  /// `-O2 -std=c++20 -march=native -fPIC -shared`.
  std::vector<std::string> options{};
  /// Headers held in memory, by the name that `#include "..."` gives.
  std::map<std::string, std::string> headers{};
  /// CUDA only: expressions such as "scale<float>" to instantiate; see `Artifact::lowered_names`.
  std::vector<std::string> name_expressions{};
  BuildPriority priority = BuildPriority::kNormal;
  /// The limit for queueing and building together. Once it has passed, the call fails with
  /// `Timeout`.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// A stop request ends the call with `Cancelled`, and the build too unless others wait for it.
  std::stop_token stop{};
};

/// One message of a compiler or linker.
struct Diagnostic {
  enum class Severity : std::uint8_t { kNote, kWarning, kError };

  Severity severity = Severity::kError;
  std::string file;          ///< Empty when the message has no place, as the linker's often do.
  std::uint32_t line = 0;    ///< From 1; 0 when unknown.
  std::uint32_t column = 0;  ///< From 1; 0 when unknown.
  std::string message;
  std::string option;  ///< The flag or number that controls it, such as "-Wunused-variable".
};

/// Where a build's output came from.
enum class BuildOrigin : std::uint8_t {
  kCache,    ///< No compiler ran for this request.
  kPool,     ///< Built by the pool, and now cached.
  kLocal,    ///< Built by this process's child because the pool could not.
  kUnkeyed,  ///< Built by this process's child because it cannot be cached soundly.
};

/// A build's output, in `bytes`, and how it came about.
struct Artifact {
  std::string bytes;
  BuildOrigin origin = BuildOrigin::kCache;
  std::string reason;  ///< Why the origin is `kLocal` or `kUnkeyed`.
  std::string log;     ///< What the compiler printed, on a hit too.
  /// The symbol of each of the request's name expressions.
  std::map<std::string, std::string> lowered_names;
  std::chrono::duration<double> compile_time{};  ///< What the build took, whenever it ran.
  std::chrono::duration<double> queue_wait{};
  std::uint32_t queue_depth = 0;  ///< Builds waiting when this one was queued, itself included.
};

/// Builds through the cache and the compile pool of a stack, to which it connects on first use.
/// Trouble with either costs a few seconds at most, and then the build runs locally. It is
/// thread-safe. Copies share their connections, and futures keep those alive.
///
/// The C++ compiler is $STOKER_CXX, or g++ by default. The variable is read at each call.
class Compiler {
 public:
  explicit Compiler(const Stack& stack = {});

  /// A `CompileError` carries all that the compiler printed: pass it to `parse_diagnostics`.
  [[nodiscard]] Result<Artifact> build(const BuildRequest& request) const;
  [[nodiscard]] std::future<Result<Artifact>> build_async(BuildRequest request) const;

 private:
  std::shared_ptr<compile::Builder> builder_;
};

/// Finds the messages in the output of GCC, Clang, their linkers or NVRTC.
std::vector<Diagnostic> parse_diagnostics(std::string_view log);

/// Picks from a bundle the best cubin for a device of that compute capability (90 for 9.0), or else
/// PTX that its driver can compile. `driver_version` is what `cuDriverGetVersion` gives. When
/// nothing fits, the error names what the bundle holds, and both versions if they are the cause.
Result<std::string> select_image(std::string_view bundle, int compute_capability,
                                 int driver_version);

}  // namespace stoker
