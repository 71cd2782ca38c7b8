#include "services/object_store/storage.h"

#include <unistd.h>

#include <atomic>

#include "services/object_store/object_store.h"

namespace stoker::s3 {
namespace {

/// This much of an object is fetched when it is opened, so that a manifest or an index takes one
/// request and cannot be torn.
constexpr Bytes kHeadSize = kibibytes(256);

Error unsupported(std::string_view what, const Path& path) {
  return fail(Code::kUnsupported, "{} is an object, which cannot be {}", path, what);
}

/// One version of an object, to read.
class ObjectFile final : public File {
 public:
  ObjectFile(std::shared_ptr<ObjectStore> store, Url url, Response head)
      : store_(std::move(store)), url_(std::move(url)), head_(std::move(head)) {}

  Result<std::size_t> read_at(std::uint64_t offset, std::span<std::byte> into) override {
    const std::uint64_t count =
        std::min(into.size(), head_.size.count - std::min(offset, head_.size.count));
    char* const to = reinterpret_cast<char*>(into.data());
    if (count == 0) {
      return 0U;
    }
    if (offset + count <= head_.body.size()) {
      return head_.body.copy(to, count, offset);
    }
    STOKER_ASSIGN(const Response range, store_->get_range(url_, offset, {count}, head_.etag));
    return range.body.copy(to, count);
  }
  Result<Bytes> size() override { return head_.size; }
  bool direct() const override { return false; }

  Status write_at(std::uint64_t, ByteView) override { return unsupported("edited", url_.text()); }
  Status reserve(Bytes) override { return unsupported("edited", url_.text()); }
  Status truncate(Bytes) override { return unsupported("edited", url_.text()); }
  Status sync() override { return {}; }

 private:
  std::shared_ptr<ObjectStore> store_;
  Url url_;
  Response head_;
};

}  // namespace

void Storage::use_account(const Path& prefix, const Environment& variables) {
  const std::scoped_lock lock(mutex_);
  if (auto& store = stores_[prefix]; !store || store->accounts().variables() != variables) {
    store = std::make_shared<ObjectStore>(variables, ObjectStore::Options());
  }
}

Result<Environment> Storage::hand_over_account() { return store_of({})->accounts().hand_over(); }

std::shared_ptr<ObjectStore> Storage::store_of(const Path& path) {
  use_account({}, account_variables());
  const std::scoped_lock lock(mutex_);
  Path prefix = path;
  while (!stores_.contains(prefix)) {
    prefix = prefix.parent_path();
  }
  return stores_.at(prefix);
}

Result<std::unique_ptr<File>> Storage::open(const Path& path, OpenMode mode, Caching caching) {
  if (!is_url(path)) {
    return files_.open(path, mode, caching);
  }
  if (mode != OpenMode::kRead) {
    return unsupported("written in place", path);
  }
  STOKER_ASSIGN(Url url, Url::parse(path.native()));
  auto store = store_of(path);
  STOKER_ASSIGN(Response head, store->get_range(url, 0, kHeadSize, ""));
  return std::make_unique<ObjectFile>(std::move(store), std::move(url), std::move(head));
}

Result<FileInfo> Storage::info(const Path& path) {
  if (!is_url(path)) {
    return files_.info(path);
  }
  STOKER_ASSIGN(const Url url, Url::parse(path.native()));
  const auto store = store_of(path);
  STOKER_ASSIGN(const auto beneath, store->list(url, ObjectStore::Pages::kFirst));
  if (!beneath.empty() || url.key.empty()) {
    return FileInfo{true, {}};
  }
  STOKER_ASSIGN(const Response first, store->get_range(url, 0, {1}, ""));
  return FileInfo{false, first.size};
}

Result<std::vector<std::string>> Storage::list(const Path& directory) {
  if (!is_url(directory)) {
    return files_.list(directory);
  }
  STOKER_ASSIGN(const Url url, Url::parse(directory.native()));
  return store_of(directory)->list(url, ObjectStore::Pages::kAll);
}

Status Storage::make_directories(const Path& path) {
  return is_url(path) ? Status() : files_.make_directories(path);
}

Status Storage::rename(const Path& from, const Path& to) {
  return is_url(from) || is_url(to) ? unsupported("renamed", from) : files_.rename(from, to);
}

Status Storage::link(const Path& from, const Path& to) {
  return is_url(from) || is_url(to) ? unsupported("linked", from) : files_.link(from, to);
}

Status Storage::remove(const Path& path) {
  if (!is_url(path)) {
    return files_.remove(path);
  }
  STOKER_ASSIGN(const Url url, Url::parse(path.native()));
  return store_of(path)->remove(url);
}

Status Storage::remove_if_empty(const Path& directory) {
  return is_url(directory) ? Status() : files_.remove_if_empty(directory);
}

Status Storage::sync_directory(const Path& directory) {
  return is_url(directory) ? Status() : files_.sync_directory(directory);
}

Status Storage::replace(const Path& path, ByteView contents, Durability durability) {
  if (!is_url(path)) {
    return files_.replace(path, contents, durability);
  }
  STOKER_ASSIGN(const Url url, Url::parse(path.native()));
  return store_of(path)->put(url, contents);
}

Status Storage::upload(const Path& url, Bytes size,
                       const std::function<Status(std::span<std::byte>)>& fill) {
  STOKER_ASSIGN(const Url object, Url::parse(url.native()));
  return store_of(url)->upload(object, size, fill);
}

Status Storage::put_new(const Path& url, ByteView contents) {
  STOKER_ASSIGN(const Url object, Url::parse(url.native()));
  return store_of(url)->put_new(object, contents);
}

Status Storage::put_joined(const Path& url, std::span<const ByteView> pieces) {
  STOKER_ASSIGN(const Url object, Url::parse(url.native()));
  return store_of(url)->put_joined(object, pieces);
}

Status Storage::copy(const Path& from, const Path& to) {
  STOKER_ASSIGN(const Url source, Url::parse(from.native()));
  STOKER_ASSIGN(const Url target, Url::parse(to.native()));
  return store_of(to)->copy(source, target);
}

Storage& process_storage() {
  struct Owned {
    pid_t owner = ::getpid();
    Storage storage;
  };
  static std::atomic<Owned*> current = new Owned;
  if (Owned* inherited = current; inherited->owner != ::getpid()) {
    current.compare_exchange_strong(inherited, new Owned);
  }
  return current.load()->storage;
}

}  // namespace stoker::s3
