#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/clock.h"
#include "common/files/file_system.h"

namespace stoker::fuzz {

/// One parser under test. Its inputs are kept in `corpus/<name>/`. Those named `seed*` must be
/// accepted, and the rest once showed a fault.
struct Target {
  std::string_view name;
  /// Whether the input was accepted. Throws if the product breaks a promise.
  bool (*run)(std::string_view input);
  /// A seed that the product's own writer makes, for a binary format.
  std::string (*make_seed)() = nullptr;
};

std::vector<Target> all_targets();
std::vector<Target> cache_targets();
std::vector<Target> checkpoint_targets();
std::vector<Target> compile_targets();
std::vector<Target> config_targets();
std::vector<Target> daemon_targets();
std::vector<Target> model_targets();
std::vector<Target> object_store_targets();
std::vector<Target> ring_targets();
std::vector<Target> vulkan_targets();

/// How long to wait for an answer that a daemon may rightly hold back, as for a lease.
inline Duration max_wait = 100ms;  // NOLINT(bugprone-throwing-static-initialization)

/// The only folder that targets write to. The first call makes it the working directory, and leaves
/// no variable in the environment that could lead to a compiler, a daemon or an account.
const Path& scratch();
/// An empty folder of that name in `scratch`.
Path fresh_folder(std::string_view name);
void write_file(const Path& path, std::string_view contents);

inline void expect(bool holds, std::string_view promise) {
  if (!holds) {
    throw std::logic_error(fmt::format("it does not hold that {}", promise));
  }
}

template <class T>
T must(Result<T> result) {  // NOLINT(performance-unnecessary-value-param): it is moved from.
  if (!result) {
    throw std::logic_error(result.error().message);
  }
  if constexpr (!std::is_void_v<T>) {
    return *std::move(result);
  }
}

}  // namespace stoker::fuzz
