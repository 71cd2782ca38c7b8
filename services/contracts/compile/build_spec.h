#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/digest.h"
#include "common/result.h"
#include "stoker/cache.h"

namespace stoker::compile {

/// The largest input or product that can go through the pool, since each must fit in one message.
inline constexpr Bytes kMaxFileSize = mebibytes(48);

/// The subdirectories of a build's workspace, for its headers, its libraries and an inline source.
/// The command line names only paths in these, so it is the same for every requester and every
/// worker.
inline constexpr std::string_view kHeaderDirectory = "stoker.in";
inline constexpr std::string_view kLibraryDirectory = "stoker.lib";
inline constexpr std::string_view kSourceDirectory = "stoker.src";

/// In the flags of an nvcc build, this ends those of the host compiler and starts nvcc's own.
inline constexpr std::string_view kEndOfHostFlags = "--";

/// Lists a tree of files, as the digest of each by its relative path. A path that ends in a slash
/// is a directory. A packed manifest is uploaded like any other input, and a spec names it by its
/// digest.
using InputManifest = std::map<std::string, Digest>;

std::string pack_manifest(const InputManifest& manifest);
/// `InvalidArgument` if any path could lead out of the tree.
Result<InputManifest> unpack_manifest(std::string_view packed);

/// Names a toolchain across hosts. Its kind and its digest identify it, and go into the cache key.
struct ToolchainName {
  std::string kind;  ///< Such as "gcc" or "nvrtc".
  Digest digest;
  /// The rest says where the requester has it installed. These are only hints for finding it.
  std::string program;
  /// The PATH on which GCC finds its assembler and linker.
  std::string search_path;
  /// Any further paths that the kind needs; see `TritonPaths` and `identify_nvcc`.
  std::vector<std::string> components{};
};

/// Everything that decides a compiler's output. The client sends it to the pool, and both compute
/// the cache key from it.
struct BuildSpec {
  ToolchainName toolchain;
  std::vector<std::string> flags;
  /// The headers of `-include`.
  std::vector<std::string> forced_includes;
  /// The arguments for the linker, in order, or none if the build does not link. An empty string
  /// marks the source's place among them.
  std::vector<std::string> link_arguments;
  /// The source's path in the workspace, or empty if the build only links. An inline source is in
  /// `kSourceDirectory`, and is written from `source_text`. Any other is among the headers.
  std::string source_path;
  std::string source_text;
  /// True if GCC or Clang is to compile the source as C, and not as C++.
  bool is_c = false;
  /// The requester's names for `kSourceDirectory` and for the workspace, to put in the output for
  /// `__FILE__` and debuggers. They are normally empty, so that the same source hits from any
  /// directory, and debug information then gets the placeholders of debug_folders.h.
  std::string source_directory;
  std::string working_directory;
  /// How many of the requester's folders are at a `moved_folder` in the tree of headers.
  std::uint8_t moved_folders = 0;
  /// The digests of the manifests of `kHeaderDirectory` and `kLibraryDirectory`.
  Digest headers;
  Digest libraries;
  /// Asks only that the source's leading headers be precompiled, for later builds. Such a build has
  /// an empty product, and does not use the cache.
  bool headers_only = false;

  bool has_inline_source() const { return source_path.starts_with(kSourceDirectory); }
};

/// Computes the build's cache key. The manifests must be those that the spec names. They are used
/// only for the key's fields, by which `stoker cache explain` names a header that changed.
cache::Key cache_key_of(const BuildSpec& spec, const InputManifest& headers,
                        const InputManifest& libraries);

/// The result of a successful build, as it is kept in the cache.
struct Product {
  /// The compiler's output file.
  std::string bytes;
  /// What the compiler printed, with the workspace's paths in it.
  std::string log;
  std::chrono::milliseconds compile_time{0};
  /// For CUDA, the symbol of each name expression.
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

/// Returns the place in `kHeaderDirectory` for one of the requester's normalised paths. Absolute
/// paths go under "a/" and relative ones under "r/", so a project that uses relative paths hits
/// wherever it is checked out. `Unsupported` if the path starts with too many "..".
Result<std::string> tree_path(std::string_view path);
/// Returns the place in `kHeaderDirectory`, with a slash at its end, of a folder that goes by a
/// number and not by its absolute path. That lets a second checkout of a project hit.
std::string moved_folder(std::size_t number);
/// Reverses `tree_path`. `moved` has the requester's path for each `moved_folder`. One that it
/// lacks is shown by its number.
std::string requester_path(std::string_view tree_path, std::span<const std::string> moved = {});
/// Returns each prefix that paths have in the workspace, with the requester's prefix for the same
/// place. The first that matches a path is the right one.
std::vector<std::pair<std::string, std::string>> path_prefixes();

}  // namespace stoker::compile
