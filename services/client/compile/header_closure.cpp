#include "services/client/compile/header_closure.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "services/client/compile/moved_folders.h"
#include "services/contracts/compile/normal_path.h"
#include "services/contracts/compile/string_list.h"

namespace stoker::compile {
namespace {

constexpr std::size_t kMostFiles = 50'000;

std::string parent_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, std::max<std::size_t>(slash, 1));
}

/// Follows includes from file to file, and collects them in a manifest.
class HeaderWalk {
 public:
  HeaderWalk(const HeaderQuery& query, FileDependencies& dependencies)
      : query_(query), dependencies_(dependencies) {}

  /// Returns the packed manifest, followed by the folders that were moved.
  Result<Memo::Answer> run() && {
    for (const std::string& directory : query_.search_directories) {
      entered_.insert(directory);
      if (FileStamp::of(on_disk(directory)).is_directory()) {
        STOKER_TRY(add_directory(directory));
      }
    }
    for (const std::string& file : query_.files) {
      STOKER_TRY(add_file(file));
    }
    for (const HeaderName& header : query_.names) {
      STOKER_TRY(search(header.name, "the source"));
    }
    STOKER_TRY(read_pending());
    if (computed_include_ || !uncacheable_.empty()) {
      STOKER_TRY(ask_preprocessor());
    }
    Memo::Answer answer;
    if (query_.moves_folders && !needs_real_paths_) {
      answer = choose_moved_folders(query_, entered_);
    }
    InputManifest moved;
    for (const auto& [place, digest] : manifest_) {
      moved.emplace(place_after_moving(place, answer), digest);
    }
    answer.insert(answer.begin(), pack_manifest(moved));
    return answer;
  }

 private:
  std::string on_disk(const std::string& path) const {
    return path.starts_with('/') ? path : query_.directory.native() + '/' + path;
  }

  Status add_directory(const std::string& path) {
    STOKER_ASSIGN(const std::string place, tree_path(lexically_normal(path)));
    manifest_.try_emplace(place.ends_with('/') ? place : place + '/');
    return {};
  }

  /// Queues a file to be read. The pool's tree has no symbolic links, so a ".." in the path is
  /// allowed only if it leads where its text suggests. Each directory that it climbs out of must be
  /// in the tree.
  Status add_file(const std::string& path) {
    const std::string normal = lexically_normal(path);
    if (!dependencies_.watch(on_disk(path)).same_file(dependencies_.watch(on_disk(normal)))) {
      return fail(Code::kUnsupported, "{} is missing, or climbs out of a symbolic link", path);
    }
    for (auto up = path.find("/../"); up != std::string::npos; up = path.find("/../", up + 1)) {
      STOKER_TRY(add_directory(path.substr(0, up + 1)));
      entered_.insert(lexically_normal(path.substr(0, up + 3)));
    }
    if (files_.insert(normal).second) {
      entered_.insert(parent_of(normal));
      pending_.push_back(normal);
    }
    return {};
  }

  Status search(const std::string& name, const std::string& includer) {
    if (name.starts_with('/')) {
      if (dependencies_.watch(name).is_file()) {
        uncacheable_[includer] = "an absolute #include";
      }
      return {};
    }
    if (!searched_.insert(name).second) {
      return {};
    }
    for (const std::string& directory : query_.search_directories) {
      const std::string path = fmt::format("{}/{}", directory, name);
      if (FileStamp::of(on_disk(path)).is_file()) {
        STOKER_TRY(add_file(path));
      } else {
        watch_absence(on_disk(path));
      }
    }
    return {};
  }

  /// Records that the answer depends on `path` not existing. Most names are missing from most
  /// directories, so this watches the nearest parent that exists, whose stamp covers all such
  /// names.
  void watch_absence(const std::string& path) {
    std::error_code ignored;
    if (std::filesystem::is_symlink(path, ignored)) {
      dependencies_.watch(path);
    }
    const std::string parent = parent_of(path);
    if (!absent_from_.insert(parent).second) {
      return;
    }
    if (FileStamp::of(parent).is_directory()) {
      dependencies_.watch(parent);
    } else {
      watch_absence(parent);
    }
  }

  Status read_pending() {
    while (!pending_.empty()) {
      if (files_.size() > kMostFiles) {
        return fail(Code::kUnsupported, "it could include more than {} files", kMostFiles);
      }
      const std::string path = std::move(pending_.back());
      pending_.pop_back();
      STOKER_TRY(read(path));
    }
    return {};
  }

  Status read(const std::string& path) {
    STOKER_ASSIGN(const std::string text,
                  read_file(local_file_system(), on_disk(path), kMaxFileSize));
    STOKER_ASSIGN(const std::string place, tree_path(path));
    const Digest digest = manifest_[place] = Digest::of(text);
    const Directives directives = scan_directives(text);
    computed_include_ |= directives.computed_include && !is_under_any(path, query_.self_contained);
    needs_real_paths_ |= directives.names_own_path && !is_installed(path) &&
                         !is_under_any(path, query_.standard_directories);
    if (!directives.uncacheable.empty()) {
      uncacheable_[path] = directives.uncacheable;
    }
    std::error_code ignored;
    const Path target = std::filesystem::is_symlink(on_disk(path), ignored)
                            ? std::filesystem::canonical(on_disk(path), ignored)
                            : Path();
    bool includes_neighbour = false;
    for (const HeaderName& header : directives.headers) {
      const std::string beside = parent_of(path) + '/' + header.name;
      // If a system header is a symbolic link, GCC may look for its quoted includes beside the
      // link's target. The tree cannot reproduce that, so both places must give the same file.
      if (header.quoted && !target.empty() &&
          dependencies_.watch(target.parent_path() / header.name) !=
              dependencies_.watch(on_disk(beside))) {
        uncacheable_[path] = "#include \"...\", and is a link to a file with other neighbours";
      }
      if (header.quoted && dependencies_.watch(on_disk(beside)).is_file()) {
        STOKER_TRY(add_file(beside));
        includes_neighbour = true;
      }
      STOKER_TRY(search(header.name, path));
    }
    if (directives.pragma_once || query_.merges_equal_files) {
      note_identical_copy(path, digest, includes_neighbour);
    }
    return {};
  }

  /// In the pool's tree, files with equal contents are hard links, so `#pragma once` takes them for
  /// one file, and Clang always does. That changes the result only if they include their
  /// neighbours, which may differ. This marks separate copies of such a file as uncacheable.
  void note_identical_copy(const std::string& path, const Digest& digest, bool includes_neighbour) {
    Copies& copies = copies_[digest];
    copies.paths.push_back(path);
    copies.include_neighbours |= includes_neighbour;
    for (const std::string& other : copies.paths) {
      if (copies.include_neighbours &&
          !dependencies_.watch(on_disk(other)).same_file(dependencies_.watch(on_disk(path)))) {
        uncacheable_[path] = uncacheable_[other] = "its neighbours, and has an identical copy";
      }
    }
  }

  /// Asks the preprocessor which files are really used, to resolve `#include MACRO` and to see
  /// whether the uncacheable ones matter. The answer depends on the source's text and flags, so it
  /// is not memoized.
  Status ask_preprocessor() {
    dependencies_.mark_untrackable();
    if (!query_.preprocess) {
      return uncacheable_.empty() ? fail(Code::kUnsupported, "it has #include with a macro")
                                  : unsupported(*uncacheable_.begin());
    }
    STOKER_ASSIGN(const std::vector<std::string> used, query_.preprocess());
    for (const std::string& path : used) {
      if (path != query_.inline_source) {
        STOKER_TRY(add_file(path));
      }
    }
    STOKER_TRY(read_pending());
    std::set<std::string> normal{"the source"};
    std::ranges::transform(used, std::inserter(normal, normal.end()), lexically_normal);
    for (const auto& uncacheable : uncacheable_) {
      if (normal.contains(uncacheable.first)) {
        return unsupported(uncacheable);
      }
    }
    return {};
  }

  static Error unsupported(const std::pair<const std::string, std::string>& uncacheable) {
    return fail(Code::kUnsupported, "{} uses {}", uncacheable.first, uncacheable.second);
  }

  const HeaderQuery& query_;
  FileDependencies& dependencies_;
  InputManifest manifest_;
  std::vector<std::string> pending_;
  std::unordered_set<std::string> files_;
  std::unordered_set<std::string> searched_;
  std::unordered_set<std::string> absent_from_;
  /// The directories that a search starts in, or climbs to.
  std::set<std::string> entered_;
  struct Copies {
    std::vector<std::string> paths;
    bool include_neighbours = false;
  };
  std::unordered_map<Digest, Copies> copies_;
  /// For each file that would make the build uncacheable if it were used, the reason.
  std::map<std::string, std::string> uncacheable_;
  bool computed_include_ = false;
  bool needs_real_paths_ = false;
};

}  // namespace

Result<HeaderClosure> header_closure(const HeaderQuery& query, const Memo& memo) {
  std::vector<std::string> question{
      fmt::format("headers 3 {} {}", query.merges_equal_files, query.moves_folders)};
  for (const auto* paths : {&query.search_directories, &query.files, &query.self_contained,
                            &query.standard_directories}) {
    for (const std::string& path : *paths) {
      question.push_back(path);
      if (!path.starts_with('/')) {
        question.push_back(query.directory);
      }
    }
    question.emplace_back();
  }
  for (const HeaderName& header : query.names) {
    question.push_back(header.name);
  }
  const auto compute = [&](FileDependencies& dependencies) {
    return HeaderWalk(query, dependencies).run();
  };
  STOKER_ASSIGN(Memo::Answer answer, memo.get_or_compute(question, compute));
  return HeaderClosure{std::move(answer.at(0)), {answer.begin() + 1, answer.end()}};
}

}  // namespace stoker::compile
