#include "services/client/compile/build_plan.h"

#include <algorithm>
#include <unordered_map>

#include "services/client/compile/moved_folders.h"
#include "services/contracts/compile/normal_path.h"

namespace stoker::compile {

namespace {

/// What the build's command line calls one of the requester's normalised paths.
Result<std::string> workspace_path(std::string_view path) {
  STOKER_ASSIGN(const std::string place, tree_path(path));
  return fmt::format("{}/{}", kHeaderDirectory, place);
}

/// Rewrites a word that ends in a `workspace_path`, for the folders that have been moved.
void follow_move(std::string& word, const std::vector<std::string>& folders) {
  if (const std::size_t at = word.find(fmt::format("{}/", kHeaderDirectory));
      at != std::string::npos && !word.starts_with("-D")) {
    const std::size_t place = at + kHeaderDirectory.size() + 1;
    word.replace(place, std::string::npos, place_after_moving(word.substr(place), folders));
  }
}

}  // namespace

Result<Directives> BuildPlan::add_source(const std::string& path, HeaderQuery& query,
                                         bool may_inline) {
  if (!FileStamp::of(directory / path).is_file()) {
    return fail(Code::kUnsupported, "{} is not a regular file", path);
  }
  STOKER_ASSIGN(std::string text, read_file(local_file_system(), directory / path, kMaxFileSize));
  Directives directives = scan_directives(text);
  if (!directives.uncacheable.empty()) {
    return fail(Code::kUnsupported, "{} uses {}", path, directives.uncacheable);
  }
  source_prefix = path.substr(0, path.rfind('/') + 1);
  if (!may_inline || directives.computed_include ||
      std::ranges::any_of(directives.headers, [&](const HeaderName& header) {
        return header.quoted && FileStamp::of(directory / source_prefix / header.name).is_file();
      })) {
    query.files.push_back(normalise(directory, path));
    STOKER_ASSIGN(spec.source_path, workspace_path(query.files.back()));
  } else {
    query.names.insert(query.names.end(), directives.headers.begin(), directives.headers.end());
    spec.source_path = fmt::format("{}/{}", kSourceDirectory, path.substr(source_prefix.size()));
    spec.source_text = std::move(text);
    query.inline_source = normalise(directory, path);
  }
  return directives;
}

Status BuildPlan::add_include_directory(const std::string& flag, const std::string& path,
                                        HeaderQuery& query) {
  STOKER_ASSIGN(const std::string place, workspace_path(path));
  spec.flags.push_back(flag + place);
  query.search_directories.push_back(path);
  return {};
}

Status BuildPlan::add_forced_include(const std::string& name, HeaderQuery& query) {
  if (name.starts_with('/') || FileStamp::of(directory / name).is_file()) {
    query.files.push_back(normalise(directory, name));
    STOKER_ASSIGN(spec.forced_includes.emplace_back(), workspace_path(query.files.back()));
  } else {
    query.names.push_back({name, true});
    spec.forced_includes.push_back(name);
  }
  return {};
}

Status BuildPlan::finish(const HeaderQuery& query, const Memo& memo) {
  STOKER_ASSIGN(HeaderClosure closure, header_closure(query, memo));
  STOKER_ASSIGN(headers, unpack_manifest(closure.packed_manifest));
  moved_folders = std::move(closure.moved_folders);
  spec.moved_folders = static_cast<std::uint8_t>(moved_folders.size());
  follow_move(spec.source_path, moved_folders);
  for (auto* words : {&spec.flags, &spec.forced_includes}) {
    for (std::string& word : *words) {
      follow_move(word, moved_folders);
    }
  }
  spec.headers = Digest::of(closure.packed_manifest);
  spec.libraries = Digest::of(pack_manifest(libraries));
  return {};
}

Status BuildPlan::read_inputs(const std::vector<Digest>& digests,
                              const std::function<Status(std::string)>& take) const {
  std::unordered_map<Digest, std::string_view> header_paths;
  for (const auto& [path, digest] : headers) {
    header_paths.emplace(digest, path);
  }
  const auto read = [&](const Digest& digest) -> Result<std::string> {
    if (digest == spec.headers) {
      return pack_manifest(headers);
    }
    if (digest == spec.libraries) {
      return pack_manifest(libraries);
    }
    if (const auto header = header_paths.find(digest); header != header_paths.end()) {
      return read_file(local_file_system(),
                       directory / requester_path(header->second, moved_folders), kMaxFileSize);
    }
    if (const auto library = library_files.find(digest); library != library_files.end()) {
      DebugFolders known_already;
      return linker_view(library->second, known_already);
    }
    if (const auto file = whole_files.find(digest); file != whole_files.end()) {
      return read_file(local_file_system(), file->second, kMaxFileSize);
    }
    return fail(Code::kInternal, "the pool asked for a file that is not one of the build's");
  };
  for (const Digest& digest : digests) {
    STOKER_ASSIGN(std::string contents, read(digest));
    STOKER_TRY(take(std::move(contents)));
  }
  return {};
}

std::string BuildPlan::with_requester_paths(std::string_view log) const {
  auto prefixes = path_prefixes();
  prefixes.emplace_back(fmt::format("{}/", kSourceDirectory), source_prefix);
  for (std::size_t number = 0; number < moved_folders.size(); ++number) {
    prefixes.emplace_back(fmt::format("{}/{}", kHeaderDirectory, moved_folder(number)),
                          moved_folders[number] + '/');
  }
  std::string local;
  while (!log.empty()) {
    const std::size_t at = std::min(log.find("stoker."), log.size());
    local += log.substr(0, at);
    log.remove_prefix(at);
    const auto known = std::ranges::find_if(
        prefixes, [&](const auto& prefix) { return log.starts_with(prefix.first); });
    local += known != prefixes.end() ? std::string_view(known->second) : log.substr(0, 1);
    log.remove_prefix(known != prefixes.end() ? known->first.size() : log.substr(0, 1).size());
  }
  return local;
}

}  // namespace stoker::compile
