#pragma once

#include <chrono>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/digest.h"
#include "common/result.h"
#include "stoker/cache.h"

namespace stoker::compile {

/// The largest input or product that goes through the pool; one must fit in a message.
inline constexpr Bytes kMaxFileSize = mebibytes(48);

/// A build runs in a directory that holds these and nothing else, so its command line has no path
/// of the requester's or the worker's in it.
inline constexpr std::string_view kHeaderDirectory = "stoker.in";
inline constexpr std::string_view kLibraryDirectory = "stoker.lib";
inline constexpr std::string_view kSourceDirectory = "stoker.src";

/// A tree of files: the digest of each by its relative path. A path that ends in a slash is a
/// directory. It travels like any other input, and a build names it by its digest.
using Manifest = std::map<std::string, Digest>;

std::string pack_manifest(const Manifest& manifest);
/// Refuses any path that could lead out of the tree.
Result<Manifest> unpack_manifest(std::string_view packed);

struct ToolchainName {
  std::string kind;  ///< Such as "gcc" or "nvrtc".
  Digest digest;
  /// Where the requester has it. Hints, which are no part of the key.
  std::string program;
  std::string search_path;
  std::vector<std::string> components{};
};

/// Everything that decides a compiler's output.
struct BuildSpec {
  ToolchainName toolchain;
  std::vector<std::string> flags;
  std::vector<std::string> forced_includes;
  /// Empty unless the build links. An empty word stands for the source.
  std::vector<std::string> link_arguments;
  /// In `kHeaderDirectory`; or in `kSourceDirectory`, to be filled with `source_text`; or empty.
  std::string source_path;
  std::string source_text;
  /// What the output should call `kSourceDirectory` and the build's own directory. Empty where that
  /// does not matter, so that the same source hits from anywhere.
  std::string source_directory;
  std::string working_directory;
  Digest headers;    ///< The manifest of `kHeaderDirectory`.
  Digest libraries;  ///< The manifest of `kLibraryDirectory`.
  /// Asks only that the source's leading headers be precompiled, for builds to come. Such a build
  /// has no product, and the cache never hears of it.
  bool headers_only = false;

  bool has_inline_source() const { return source_path.starts_with(kSourceDirectory); }
};

/// The manifests must be the build's. They only make the key's fields readable.
cache::Key cache_key_of(const BuildSpec& spec, const Manifest& headers, const Manifest& libraries);

/// What a successful build leaves in the cache.
struct Product {
  std::string bytes;
  std::string log;
  std::chrono::milliseconds compile_time{0};
  std::map<std::string, std::string> lowered_names;
};

std::string pack_product(const Product& product);
Result<Product> unpack_product(std::string_view packed);

/// The pool's answer to a request whose build succeeded.
struct PoolResult {
  /// For `unpack_product`.
  std::string packed_product;
  /// True if no compiler ran for this request: it joined an equal one, or the cache had the product
  /// by the time its turn came.
  bool reused = false;
  /// How long this request waited before its build started.
  Duration queue_wait{};
  /// How many builds were waiting just after this request arrived.
  std::uint32_t queue_depth = 0;
};

/// Where in `kHeaderDirectory` the requester's normalised path goes. A relative one stays relative,
/// so a project hits wherever it is checked out. `Unsupported` if it climbs too far.
Result<std::string> tree_path(std::string_view path);
/// The reverse.
std::string requester_path(std::string_view tree_path);
/// The starts of the paths that a build's compiler sees, each with what the requester calls it.
std::vector<std::pair<std::string, std::string>> path_prefixes();

}  // namespace stoker::compile
