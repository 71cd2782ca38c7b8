#include "tests/cpp/support/disk/synced_tree.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>

#include "common/fd.h"

namespace stoker::testing {

struct SyncedTree::Inode {
  Fd held;  ///< So that its number is not given to another.
  bool is_directory = false;
  const std::string* data = nullptr;
  const std::string* synced_data = nullptr;
  Names names;
  Names synced_names;
};

struct SyncedTree::Survival {
  size_t data_percent = 0;
  bool names = false;
  /// The unsynced name that fares otherwise than the rest.
  std::pair<const Inode*, std::string> exception = {};

  DiskImage image = {};
  std::map<std::pair<const Inode*, std::string>, std::string> unsynced = {};
};

void write_image(const DiskImage& image, const Path& root) {
  for (const auto& [name, contents] : image) {
    if (contents == nullptr) {
      std::filesystem::create_directory(root / name);
    } else {
      std::ofstream(root / name, std::ios::binary) << *contents;
    }
  }
}

SyncedTree::SyncedTree(Path root) : path_(std::move(root)), root_(look_at(path_)) {}

const std::string* SyncedTree::intern(std::string contents) {
  return &*contents_.insert(std::move(contents)).first;
}

std::shared_ptr<SyncedTree::Inode> SyncedTree::look_at(const Path& path) {
  Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) {
    return nullptr;
  }
  std::shared_ptr<Inode> inode = inodes_[status.st_ino].lock();
  if (!inode) {
    inodes_[status.st_ino] = inode = std::make_shared<Inode>();
    inode->held = std::move(file);
    inode->is_directory = S_ISDIR(status.st_mode);
    inode->synced_data = intern("");
  }
  if (inode->is_directory) {
    Names names;
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      names[entry.path().filename()] = look_at(entry.path());
    }
    inode->names = std::move(names);
  } else {
    inode->data = intern(*read_file(local_file_system(), path, gibibytes(1)));
  }
  return inode;
}

void SyncedTree::sync(const Path& path) {
  look_at(path_);  // What is synced before its name must be held by its directory.
  if (const std::shared_ptr<Inode> inode = look_at(path)) {
    inode->synced_data = inode->data;
    inode->synced_names = inode->names;
  }
}

void SyncedTree::collect(const Inode& directory, const std::string& prefix, Survival& survival) {
  struct stat status{};
  const bool is_removed = ::fstat(directory.held.get(), &status) == 0 && status.st_nlink == 0;
  Names now = is_removed ? Names() : directory.names;
  Names synced = directory.synced_names;
  Names either = now;
  either.insert(synced.begin(), synced.end());
  for (const auto& named : either) {
    const std::string& name = named.first;
    const std::pair place(&directory, name);
    if (now[name] != synced[name]) {
      survival.unsynced[place] = prefix + name;
    }
    const Inode* inode =
        (survival.names != (place == survival.exception) ? now : synced)[name].get();
    if (inode == nullptr) {
      continue;
    }
    const std::string*& contents = survival.image[prefix + name];
    if (inode->is_directory) {
      collect(*inode, prefix + name + "/", survival);
    } else if (survival.data_percent == 0 || inode->data == inode->synced_data) {
      contents = inode->synced_data;
    } else {
      const size_t kept = std::min(inode->synced_data->size(), inode->data->size());
      const size_t more = (inode->data->size() - kept) * survival.data_percent / 100;
      contents = intern(inode->data->substr(0, kept + more));
    }
  }
}

std::vector<std::pair<std::string, DiskImage>> SyncedTree::after_crash() {
  look_at(path_);
  std::vector<std::pair<std::string, DiskImage>> images;
  const auto add = [&](Survival survival, const std::string& but = "") {
    collect(*root_, "", survival);
    images.emplace_back(
        fmt::format("keeping {}% of unsynced data and {} unsynced name{}{}", survival.data_percent,
                    survival.names ? "every" : "no", but.empty() ? "" : " but ", but),
        std::move(survival.image));
    return std::move(survival.unsynced);
  };
  for (const bool names : {false, true}) {
    for (const auto& [place, path] : add({0, names})) {
      add({0, names, place}, path);
    }
    add({50, names});
    add({100, names});
  }
  return images;
}

}  // namespace stoker::testing
