#include "services/object_store/account_source.h"

#include <sys/stat.h>

#include <algorithm>

namespace stoker::s3 {
namespace {

/// Lookups that fail, or that bring nothing new, are spaced by a pause that doubles between these.
constexpr Duration kShortestLookupPause = 250ms;
constexpr Duration kLongestLookupPause = 30s;

// The entries that `hand_over` adds. No variable can have such a name.
constexpr const char* kHandedKeys = "=keys";
constexpr const char* kHandedPython = "=python";
constexpr const char* kHandedDirectory = "=directory";
constexpr const char* kHandedRoot = "=root";
constexpr std::string_view kHandedVariable = "=variable ";

/// Differs between containers, though not in a service that systemd has confined.
std::string root_identity() {
  struct stat root{};
  ::stat("/", &root);
  return fmt::format("{}.{}", root.st_dev, root.st_ino);
}

/// The lookup of the process that handed these variables over, or else this process's own.
Result<KeyLookup> lookup_for(Environment variables) {
  if (variables == account_variables()) {
    return own_key_lookup();
  }
  if (!variables.contains(kHandedKeys)) {
    return fail(Code::kNotFound, "the job has its keys from a file that the stager does not see");
  }
  // Here the job's paths would name other programs and files, which might give another identity.
  if (variables[kHandedRoot] != root_identity()) {
    return fail(Code::kUnsupported, "the job is in another container, so only it can fetch more");
  }
  KeyLookup lookup{.python = variables[kHandedPython], .environment = {}, .directory = "/"};
  if (std::error_code unknown; std::filesystem::exists(variables[kHandedDirectory], unknown)) {
    lookup.directory = variables[kHandedDirectory];
  }
  for (const auto& [name, value] : variables) {
    if (name.starts_with(kHandedVariable)) {
      lookup.environment[name.substr(kHandedVariable.size())] = value;
    }
  }
  return lookup;
}

Result<FetchedKeys> fetch_for(const Environment& variables) {
  STOKER_ASSIGN(const KeyLookup lookup, lookup_for(variables));
  return fetch_keys(lookup);
}

}  // namespace

AccountSource::AccountSource(Environment variables) : variables_(std::move(variables)) {
  if (const auto handed = variables_.find(kHandedKeys); handed != variables_.end()) {
    if (Result<FetchedKeys> keys = parse_keys(handed->second)) {
      keep(*std::move(keys));
    }
  }
}

Result<Account> AccountSource::current() {
  STOKER_ASSIGN(Account account, read_account());
  if (!account.key_id.empty()) {
    return account;
  }
  STOKER_TRY(renew_if_due());
  const std::scoped_lock lock(mutex_);
  if (failure_ && !has_usable_keys()) {
    return fail(Code::kOutage, "the credentials for S3 have expired, and were not renewed: {}",
                failure_->message);
  }
  account.key_id = keys_->key_id;
  account.secret = keys_->secret;
  account.session_token = keys_->session_token;
  return account;
}

void AccountSource::note_expired(const Account& account) {
  const std::scoped_lock lock(mutex_);
  if (keys_ && keys_->key_id == account.key_id && keys_->session_token == account.session_token) {
    is_refused_ = true;
  }
}

Result<Environment> AccountSource::hand_over() {
  STOKER_ASSIGN(const Account account, read_account());
  Environment variables = variables_;
  if (!account.key_id.empty()) {
    return variables;
  }
  STOKER_TRY(renew_if_due());
  const KeyLookup lookup = own_key_lookup();
  variables[kHandedPython] = lookup.python;
  variables[kHandedDirectory] = lookup.directory;
  variables[kHandedRoot] = root_identity();
  for (const auto& [name, value] : lookup.environment) {
    variables[std::string(kHandedVariable) + name] = value;
  }
  const std::scoped_lock lock(mutex_);
  variables[kHandedKeys] = keys_->text;
  return variables;
}

Result<Account> AccountSource::read_account() {
  Result<Account> found = find_account(variables_);
  const std::scoped_lock lock(mutex_);
  // A file that has lost its keys is being rewritten. A lookup might find another identity's.
  if (found && (!found->key_id.empty() || !last_read_ || last_read_->key_id.empty())) {
    last_read_ = *found;
  }
  // Without fetched keys, an earlier reading that had none of its own is of no use.
  return last_read_ && (keys_ || found || !last_read_->key_id.empty()) ? *last_read_ : found;
}

Status AccountSource::renew_if_due() {
  const auto is_due = [&] {
    return (is_refused_ || SystemClock().wall() >= renew_at_) && pause_ends_.expired();
  };
  std::unique_lock fetching(fetch_mutex_, std::try_to_lock);
  std::unique_lock lock(mutex_);
  if (!fetching && !has_usable_keys()) {
    lock.unlock();
    fetching.lock();
    lock.lock();
  }
  if (fetching && is_due()) {
    lock.unlock();
    Result<FetchedKeys> fetched = fetch_for(variables_);
    lock.lock();
    const bool is_news = fetched && (!keys_ || keys_->text != fetched->text);
    pause_ =
        std::clamp(is_news ? Duration() : 2 * pause_, kShortestLookupPause, kLongestLookupPause);
    pause_ends_ = Deadline::after(pause_);
    failure_ = fetched ? std::nullopt : std::optional(fetched.error());
    if (fetched) {
      keep(*std::move(fetched));
    }
  }
  if (keys_) {
    return {};
  }
  return fail(Code::kPermissionDenied,
              "there are no credentials for S3 ({}); set AWS_ACCESS_KEY_ID and "
              "AWS_SECRET_ACCESS_KEY, or give the AWS profile keys or a way to get them",
              failure_->message);
}

void AccountSource::keep(FetchedKeys keys) {
  const WallTime now = SystemClock().wall();
  renew_at_ = keys.expiry ? now + ((*keys.expiry - now) / 2) : WallTime::max();
  is_refused_ = false;
  keys_ = std::move(keys);
}

bool AccountSource::has_usable_keys() const {
  return keys_ && !is_refused_ && SystemClock().wall() < keys_->expiry.value_or(WallTime::max());
}

}  // namespace stoker::s3
