#include "compile_worker/queue/input_store.h"

#include <unistd.h>

#include <algorithm>
#include <set>

namespace stoker::compile {
namespace {

constexpr std::size_t kTreesKept = 16;
constexpr Bytes kBlockSize = kibibytes(4);

}  // namespace

bool InputTree::is_complete() const {
  const std::string root = directory.path().native() + '/';
  return ::access(root.c_str(), F_OK) == 0 && std::ranges::all_of(manifest, [&](const auto& entry) {
           return ::access((root + entry.first).c_str(), F_OK) == 0;
         });
}

Status InputStore::add(std::string_view contents) {
  const Digest digest = Digest::of(contents);
  if (use(digest) != nullptr) {
    return {};
  }
  STOKER_TRY(
      local_file_system().replace(path_of(digest), bytes_of(contents), Durability::kUnsynced));
  blobs_.push_front({digest, std::max(Bytes{contents.size()}, kBlockSize)});
  index_[digest] = blobs_.begin();
  size_ += blobs_.front().size;
  while (size_ > capacity_) {
    forget(blobs_.back().digest);
  }
  return {};
}

const InputStore::Blob* InputStore::use(const Digest& digest) {
  const auto found = index_.find(digest);
  if (found == index_.end()) {
    return nullptr;
  }
  if (::access(path_of(digest).c_str(), F_OK) != 0) {
    forget(digest);
    return nullptr;
  }
  blobs_.splice(blobs_.begin(), blobs_, found->second);
  return &blobs_.front();
}

void InputStore::forget(Digest digest) {
  const auto blob = index_.extract(digest).mapped();
  size_ -= blob->size;
  blobs_.erase(blob);
  std::ignore = local_file_system().remove(path_of(digest));
}

Result<std::shared_ptr<const InputTree>> InputStore::tree(const Digest& manifest,
                                                          std::vector<Digest>& missing) {
  const auto kept = std::ranges::find(trees_, manifest, [](auto& tree) { return tree.first; });
  if (kept != trees_.end()) {
    if (kept->second->is_complete()) {
      trees_.splice(trees_.begin(), trees_, kept);
      return kept->second;
    }
    trees_.erase(kept);
  }
  if (use(manifest) == nullptr) {
    missing.push_back(manifest);
    return nullptr;
  }
  STOKER_ASSIGN(const std::string packed,
                read_file(local_file_system(), path_of(manifest), kMaxFileSize));
  STOKER_ASSIGN(InputManifest files, unpack_manifest(packed));
  std::set<Digest> absent;
  for (const auto& [path, digest] : files) {
    if (!path.ends_with('/') && use(digest) == nullptr) {
      absent.insert(digest);
    }
  }
  missing.insert(missing.end(), absent.begin(), absent.end());
  if (!absent.empty()) {
    return nullptr;
  }

  STOKER_ASSIGN(auto tree, lay_out(std::move(files)));
  trees_.emplace_front(manifest, tree);
  if (trees_.size() > kTreesKept) {
    trees_.pop_back();
  }
  return tree;
}

Result<std::shared_ptr<const InputTree>> InputStore::lay_out(InputManifest manifest) {
  FileSystem& files = local_file_system();
  STOKER_ASSIGN(auto directory, TemporaryDirectory::create(directory_));
  Bytes size;
  Path made;
  for (const auto& [name, digest] : manifest) {
    const Path path = directory.path() / name;
    if (made != path.parent_path()) {
      made = path.parent_path();
      STOKER_TRY(files.make_directories(made));
    }
    if (name.ends_with('/')) {
      continue;
    }
    STOKER_TRY(files.link(path_of(digest), path));
    size += index_.at(digest)->size;
  }
  return std::make_shared<const InputTree>(
      InputTree{std::move(manifest), std::move(directory), size});
}

}  // namespace stoker::compile
