#include "checkpoint_stager/storage/job_accounts.h"

namespace stoker::checkpoint {
namespace {

/// Whether other credentials might succeed. An expired token is reported as an outage.
template <class T>
bool may_be_the_account(const Result<T>& result) {
  return !result &&
         (result.error().code == Code::kOutage || result.error().code == Code::kPermissionDenied);
}

}  // namespace

JobAccounts::JobAccounts(Path prefix, const Environment& variables)
    : prefix_(std::move(prefix)), working_(open_account(variables)), newest_(variables) {}

std::shared_ptr<JobAccounts::Account> JobAccounts::open_account(
    const Environment& variables) const {
  auto account = std::make_shared<Account>();
  account->variables = variables;
  account->storage.use_account(prefix_, variables);
  return account;
}

bool JobAccounts::offer(const Environment& variables) {
  const std::scoped_lock lock(mutex_);
  if (variables.empty() || variables == working_->variables ||
      (other_ && variables == other_->variables)) {
    return false;
  }
  other_ = open_account(variables);
  newest_ = variables;
  return true;
}

Environment JobAccounts::newest() const {
  const std::scoped_lock lock(mutex_);
  return newest_;
}

template <class Method, class... Arguments>
auto JobAccounts::call(Method method, const Arguments&... arguments) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Account> first = working_;
  const std::shared_ptr<Account> second = other_;
  lock.unlock();
  auto result = (first->storage.*method)(arguments...);
  if (!second || !may_be_the_account(result)) {
    return result;
  }
  auto again = (second->storage.*method)(arguments...);
  if (may_be_the_account(again)) {
    // If either error is an outage, report that one, so that the save is kept for another try.
    return result.error().code == Code::kOutage ? std::move(result) : std::move(again);
  }
  lock.lock();
  if (other_ == second) {
    std::swap(working_, other_);
  }
  return again;
}

Status JobAccounts::upload(const Path& url, Bytes size,
                           const std::function<Status(std::span<std::byte>)>& fill) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Account> account = working_;
  lock.unlock();
  return account->storage.upload(url, size, fill);
}

Status JobAccounts::put_new(const Path& url, ByteView contents) {
  return call(&s3::Storage::put_new, url, contents);
}

Status JobAccounts::put_joined(const Path& url, std::span<const ByteView> pieces) {
  return call(&s3::Storage::put_joined, url, pieces);
}

Status JobAccounts::copy(const Path& from, const Path& to) {
  return call(&s3::Storage::copy, from, to);
}

Result<std::unique_ptr<File>> JobAccounts::open(const Path& path, OpenMode mode, Caching caching) {
  return call(&FileSystem::open, path, mode, caching);
}

Result<FileInfo> JobAccounts::info(const Path& path) { return call(&FileSystem::info, path); }

Result<std::vector<std::string>> JobAccounts::list(const Path& directory) {
  return call(&FileSystem::list, directory);
}

Status JobAccounts::make_directories(const Path& path) {
  return call(&FileSystem::make_directories, path);
}

Status JobAccounts::rename(const Path& from, const Path& to) {
  return call(&FileSystem::rename, from, to);
}

Status JobAccounts::link(const Path& from, const Path& to) {
  return call(&FileSystem::link, from, to);
}

Status JobAccounts::remove(const Path& path) { return call(&FileSystem::remove, path); }

Status JobAccounts::remove_if_empty(const Path& directory) {
  return call(&FileSystem::remove_if_empty, directory);
}

Status JobAccounts::sync_directory(const Path& directory) {
  return call(&FileSystem::sync_directory, directory);
}

Status JobAccounts::replace(const Path& path, ByteView contents, Durability durability) {
  return call(&FileSystem::replace, path, contents, durability);
}

}  // namespace stoker::checkpoint
