#include "services/contracts/compile/build_spec.h"

#include <algorithm>
#include <charconv>

#include "services/contracts/compile/memo.h"
#include "services/contracts/compile/record.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

constexpr std::string_view kManifestTag = "manifest 1";
constexpr std::string_view kProductTag = "product 1";

/// This is part of every cache key. Raise the number whenever the pool would build the same spec
/// differently, so that older products are not reused.
constexpr std::string_view kKeyTag = "job 3";

/// The place of the requester's working directory in the tree. It is nested in dummy directories,
/// so that a path may start with up to `kMostClimbs` of "../" and still be inside the tree.
constexpr std::string_view kRelativeRoot = "r/_/_/_/_/_/_/_/_/";
constexpr std::size_t kMostClimbs = 8;
/// No real folder has such a name, so an `#include "../…"` cannot stray from one into another.
constexpr std::string_view kMovedRoot = "m/stoker.folder.";

std::string_view relative_root(std::size_t climbs) {
  return kRelativeRoot.substr(0, kRelativeRoot.size() - (2 * climbs));
}

std::string climb(std::size_t climbs) {
  std::string path;
  while (climbs-- > 0) {
    path += "../";
  }
  return path;
}

bool stays_inside(std::string_view path) {
  if (path.ends_with('/')) {
    path.remove_suffix(1);
  }
  return !path.empty() && path.find('\0') == std::string_view::npos &&
         std::ranges::none_of(split(path, '/'), [](std::string_view part) {
           return part.empty() || part == "." || part == "..";
         });
}

std::string short_hex(const Digest& digest) { return to_hex(std::span(digest.bytes).first(8)); }

/// Adds the fields that describe the headers. Up to a limit, each of the user's own headers gets
/// one. Other directories with many headers get one field each, since PyTorch alone has thousands.
void describe_headers(const InputManifest& headers, std::vector<cache::Field>& fields) {
  constexpr std::size_t kAlwaysListed = 8;
  std::size_t room = 256;
  std::map<std::string_view, std::vector<const InputManifest::value_type*>> directories;
  for (const auto& entry : headers) {
    if (entry.first.ends_with('/')) {
      continue;
    }
    directories[std::string_view(entry.first).substr(0, entry.first.rfind('/') + 1)].push_back(
        &entry);
  }
  for (const auto& [directory, entries] : directories) {
    const bool users = entries.size() <= room && !is_installed(requester_path(directory));
    room -= users ? entries.size() : 0;
    std::string listing;
    for (const auto* entry : entries) {
      if (users || entries.size() <= kAlwaysListed) {
        fields.push_back({"header " + requester_path(entry->first), short_hex(entry->second)});
      } else {
        listing.append(entry->first).append(text_of(entry->second.bytes));
      }
    }
    if (!listing.empty()) {
      fields.push_back({"headers in " + requester_path(directory), short_hex(Digest::of(listing))});
    }
  }
}

}  // namespace

std::string pack_manifest(const InputManifest& manifest) {
  std::vector<std::string> fields;
  fields.reserve(manifest.size());
  for (const auto& [path, digest] : manifest) {
    fields.push_back(std::string(text_of(digest.bytes)) + path);
  }
  return pack_record(kManifestTag, fields);
}

Result<InputManifest> unpack_manifest(std::string_view packed) {
  STOKER_ASSIGN(const auto fields, unpack_record(kManifestTag, packed));
  InputManifest manifest;
  for (const std::string_view field : fields) {
    const auto digest = Digest::from_bytes(bytes_of(field.substr(0, sizeof(Digest))));
    if (!digest || !stays_inside(field.substr(sizeof(Digest)))) {
      return fail(Code::kInvalidArgument, "a manifest has a path that is not inside its tree");
    }
    manifest.emplace_hint(manifest.end(), field.substr(sizeof(Digest)), *digest);
  }
  return manifest;
}

cache::Key cache_key_of(const BuildSpec& spec, const InputManifest& headers,
                        const InputManifest& libraries) {
  const Digest source = Digest::of(spec.source_text);
  Hasher hasher;
  hasher.field(kKeyTag).field(spec.toolchain.kind).field(spec.toolchain.digest);
  for (const auto* words : {&spec.flags, &spec.forced_includes, &spec.link_arguments}) {
    hasher.field(pack_record(kKeyTag, *words));
  }
  hasher.field(spec.source_path).field(source).field(spec.source_directory);
  hasher.field(spec.working_directory).field(spec.headers).field(spec.libraries);
  hasher.field(spec.is_c ? "c" : "").field(std::to_string(spec.moved_folders));
  if (spec.headers_only) {
    hasher.field("headers only");
  }

  cache::Key key{.name = spec.toolchain.kind + "/" + hasher.finish().hex()};
  key.fields = {{"toolchain", short_hex(spec.toolchain.digest)},
                {"source", short_hex(source)},
                {"source name", spec.source_path.substr(spec.source_path.rfind('/') + 1)},
                {"language", spec.is_c ? "C" : ""},
                {"source directory", spec.source_directory},
                {"working directory", spec.working_directory},
                {"all flags, in order", short_hex(Digest::of(join(spec.flags, " ")))},
                {"forced includes", join(spec.forced_includes, " ")},
                {"link arguments", join(spec.link_arguments, " ")}};
  for (const std::string& flag : spec.flags) {
    const std::size_t tree = flag.find(kHeaderDirectory);
    const std::size_t equals = std::min(flag.find('='), flag.size());
    if (tree != std::string::npos && tree + kHeaderDirectory.size() < flag.size()) {
      const std::string directory = requester_path(flag.substr(tree + kHeaderDirectory.size() + 1));
      key.fields.push_back({"flag " + flag.substr(0, tree) + directory, "given"});
    } else {
      key.fields.push_back({"flag " + flag.substr(0, equals),
                            equals < flag.size() ? flag.substr(equals + 1) : "given"});
    }
  }
  for (const auto& [path, digest] : libraries) {
    key.fields.push_back({"linked " + path, short_hex(digest)});
  }
  describe_headers(headers, key.fields);
  return key;
}

std::string pack_product(const Product& product) {
  std::vector<std::string> fields{product.bytes, product.log,
                                  std::to_string(product.compile_time.count())};
  for (const auto& [expression, symbol] : product.lowered_names) {
    fields.insert(fields.end(), {expression, symbol});
  }
  return pack_record(kProductTag, fields);
}

Result<Product> unpack_product(std::string_view packed) {
  STOKER_ASSIGN(const auto fields, unpack_record(kProductTag, packed));
  std::int64_t milliseconds = 0;
  if (fields.size() < 3 || fields.size() % 2 == 0 ||
      std::from_chars(fields[2].begin(), fields[2].end(), milliseconds).ec != std::errc()) {
    return fail(Code::kCorrupt, "a stored build has the wrong fields");
  }
  Product product{
      std::string(fields[0]), std::string(fields[1]), std::chrono::milliseconds(milliseconds), {}};
  for (std::size_t i = 3; i < fields.size(); i += 2) {
    product.lowered_names.emplace(fields[i], fields[i + 1]);
  }
  return product;
}

Result<std::string> tree_path(std::string_view path) {
  if (path.starts_with('/')) {
    return "a" + std::string(path);
  }
  std::size_t climbs = 0;
  for (; path == ".." || path.starts_with("../"); ++climbs) {
    path.remove_prefix(std::min<std::size_t>(3, path.size()));
  }
  if (climbs > kMostClimbs || (climbs > 0 && (path == "_" || path.starts_with("_/")))) {
    return fail(Code::kUnsupported, "the relative path {}{}", climb(climbs), path);
  }
  return std::string(relative_root(climbs)).append(path == "." ? "" : path);
}

std::string moved_folder(std::size_t number) { return fmt::format("{}{}/", kMovedRoot, number); }

std::string requester_path(std::string_view tree_path, std::span<const std::string> moved) {
  if (tree_path.starts_with(kMovedRoot)) {
    tree_path.remove_prefix(kMovedRoot.size());
    std::size_t number = 0;
    const std::string_view rest(std::from_chars(tree_path.begin(), tree_path.end(), number).ptr,
                                tree_path.end());
    return (number < moved.size() ? moved[number] : fmt::format("<folder {}>", number + 1)) +
           std::string(rest);
  }
  for (std::size_t climbs = 0; climbs <= kMostClimbs; ++climbs) {
    if (tree_path.starts_with(relative_root(climbs))) {
      return climb(climbs).append(tree_path.substr(relative_root(climbs).size()));
    }
  }
  return std::string(tree_path.substr(std::min<std::size_t>(1, tree_path.size())));
}

std::vector<std::pair<std::string, std::string>> path_prefixes() {
  std::vector<std::pair<std::string, std::string>> prefixes;
  for (std::size_t climbs = 0; climbs <= kMostClimbs; ++climbs) {
    prefixes.emplace_back(fmt::format("{}/{}", kHeaderDirectory, relative_root(climbs)),
                          climb(climbs));
  }
  prefixes.emplace_back(fmt::format("{}/a/", kHeaderDirectory), "/");
  return prefixes;
}

}  // namespace stoker::compile
