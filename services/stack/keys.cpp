#include "services/stack/keys.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sodium/crypto_scalarmult_curve25519.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <sstream>

#include "common/digest.h"
#include "common/fd.h"
#include "common/random.h"
#include "common/text.h"
#include "services/contracts/cache/cache_key.h"

namespace stoker {
namespace {

constexpr std::string_view kIdentityFormat = "stoker-identity-1 ";
constexpr Bytes kMaxFileSize = mebibytes(16);
constexpr Bytes kLongestLine = kibibytes(64);
constexpr std::array kRights{rpc::Right::kRead, rpc::Right::kWrite, rpc::Right::kBuild,
                             rpc::Right::kRun, rpc::Right::kCheckpoints};

Path folder_of(const Home& home, KeyOwner owner) {
  if (owner == KeyOwner::kStager && home.uses_system(Daemon::kStager)) {
    return Home::find(kSystemHome)->data_directory(Daemon::kStager);
  }
  return home.root();
}

Status create_identity(const Path& path, mode_t mode) {
  FileSystem& files = local_file_system();
  STOKER_TRY(files.make_directories(path.parent_path()));
  const Path draft = fmt::format("{}.{}.tmp", path, random_hex(8));
  const Fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file ||
      !write_all(file.get(), bytes_of(fmt::format("{}{}\n", kIdentityFormat, random_hex(32)))) ||
      ::fsync(file.get()) != 0) {
    return fail_errno("cannot create {}", path);
  }
  const Status linked = files.link(draft, path);
  STOKER_TRY(files.remove(draft));
  return linked || linked.error().code == Code::kAlreadyExists ? Status() : linked;
}

/// Calls `visit` with each line, without its line ending. An error gets the file's name and the
/// line's number in front.
Status for_each_line(const Path& file, const std::function<Status(const std::string&)>& visit) {
  const auto contents = read_file(local_file_system(), file, kMaxFileSize);
  if (!contents) {
    return contents.error().code == Code::kNotFound ? Status() : contents.error();
  }
  std::string_view text = without_byte_order_mark(*contents);
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, text.size()));
    const Status taken =
        line.size() > kLongestLine.count
            ? fail(Code::kInvalidArgument, "the line is over the limit of {}", kLongestLine)
            : visit(std::string(line));
    if (!taken) {
      return within(fmt::format("{}:{}", file, number), taken.error());
    }
  }
  return {};
}

}  // namespace

std::optional<std::string> parse_key(std::string_view text) {
  const auto key = Digest::from_hex(trim(text));
  return key ? std::optional(key->hex()) : std::nullopt;
}

Path identity_file(const Home& home, KeyOwner owner) {
  return folder_of(home, owner) / home.identity_file().filename();
}

Result<rpc::Identity> identity_of(const Home& home, KeyOwner owner) {
  const Path path = identity_file(home, owner);
  if (!local_file_system().info(path)) {
    // The system's daemons, apart from the stagers, run as different users of one group and share
    // this key.
    const bool is_shared = home.is_system() && owner == KeyOwner::kStack;
    if (Status made = create_identity(path, is_shared ? 0640 : 0600); !made) {
      return is_shared ? fail(made.error().code, "{}; run `stoker keys show --system` as root",
                              made.error().message)
                       : made.error();
    }
  }
  STOKER_ASSIGN(const std::string text, read_file(local_file_system(), path, kibibytes(1)));
  const auto secret =
      text.starts_with(kIdentityFormat)
          ? Digest::from_hex(trim(std::string_view(text).substr(kIdentityFormat.size())))
          : std::nullopt;
  Digest open;
  if (!secret || crypto_scalarmult_curve25519_base(
                     reinterpret_cast<unsigned char*>(open.bytes.data()),
                     reinterpret_cast<const unsigned char*>(secret->bytes.data())) != 0) {
    return fail(Code::kCorrupt, "{} is not a key that this version reads", path);
  }
  return rpc::Identity{open.hex(), secret->hex()};
}

Result<std::pair<std::string, rpc::Grant>> parse_grant(const std::string& line) {
  std::istringstream words(line);
  std::string key_text;
  std::string rights;
  std::string spaces;
  std::string extra;
  rpc::Grant grant;
  words >> key_text >> grant.name >> rights >> spaces >> extra;
  const auto key = parse_key(key_text);
  if (!key || rights.empty() || rights.ends_with(',') || spaces.ends_with(',') || !extra.empty()) {
    return fail(Code::kInvalidArgument,
                "expected a key of 64 hexadecimal digits, a name, rights such as read,write, "
                "and perhaps namespaces, each with no space in it");
  }
  rights = lower_case(rights);
  for (const std::string_view word : split(rights, ',')) {
    const auto* right = std::ranges::find(kRights, word, [](rpc::Right r) { return name_of(r); });
    if (right == kRights.end()) {
      return fail(Code::kInvalidArgument,
                  R"("{}" is not a right; there are read, write, build, run and checkpoints)",
                  printable(word));
    }
    grant.rights.push_back(*right);
  }
  for (const std::string_view space : split(spaces, ',')) {
    STOKER_TRY(cache::check_namespace(space));
    grant.spaces.emplace_back(space);
  }
  // Lists of release 0.1.0 give this right as `read,write` in a namespace of the same name.
  if (!grant.spaces.empty() && !grant.allows(rpc::Right::kCheckpoints) &&
      grant.allows(rpc::Right::kRead, "checkpoints") && grant.allows(rpc::Right::kWrite)) {
    grant.rights.push_back(rpc::Right::kCheckpoints);
  }
  return std::pair(*key, std::move(grant));
}

std::string format_grant(const std::string& key, const rpc::Grant& grant) {
  std::vector<std::string_view> rights(grant.rights.size());
  std::ranges::transform(grant.rights, rights.begin(), [](rpc::Right r) { return name_of(r); });
  return fmt::format("{} {} {}{}{}", key, grant.name, fmt::join(rights, ","),
                     grant.spaces.empty() ? "" : " ", fmt::join(grant.spaces, ","));
}

Path allow_list_file(const Home& home, KeyOwner owner) {
  return folder_of(home, owner) / "allowed_keys";
}

Result<rpc::AllowList> read_allow_list(const Home& home, KeyOwner owner) {
  rpc::AllowList keys;
  STOKER_TRY(for_each_line(allow_list_file(home, owner), [&](const std::string& whole) -> Status {
    const std::string line = whole.substr(0, whole.find('#'));
    if (trim(line).empty()) {
      return {};
    }
    STOKER_ASSIGN(auto entry, parse_grant(line));
    return keys.insert(std::move(entry)).second
               ? Status()
               : Error{Code::kInvalidArgument, "the key is listed twice"};
  }));
  return keys;
}

Result<rpc::AllowList> keys_admitted_by(const Home& home, Daemon daemon) {
  STOKER_ASSIGN(rpc::AllowList keys, read_allow_list(home, key_owner(daemon)));
  if (daemon != Daemon::kStager || !home.is_system()) {
    return keys;
  }
  Result<rpc::AllowList> hosts = read_allow_list(home);
  if (hosts) {
    keys.merge(*hosts);
  } else if (hosts.error().code != Code::kPermissionDenied) {
    return hosts.error();
  }
  return keys;
}

Status edit_allow_list(const Home& home, const std::string& key,
                       const std::optional<rpc::Grant>& grant, KeyOwner owner) {
  const Path file = allow_list_file(home, owner);
  STOKER_TRY(local_file_system().make_directories(file.parent_path()));
  const Path lock_file = file.native() + ".lock";
  const Fd lock(::open(lock_file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!lock || ::flock(lock.get(), LOCK_EX) != 0) {
    return fail_errno("cannot lock {}", lock_file);
  }
  std::string text;
  STOKER_TRY(for_each_line(file, [&](const std::string& line) {
    std::string first_word;
    std::istringstream(line) >> first_word;  // This skips the same spaces as `parse_grant` does.
    if (!lower_case(first_word).starts_with(key)) {
      text.append(line).push_back('\n');
    }
    return Status();
  }));
  const std::string added = grant ? format_grant(key, *grant) + '\n' : "";
  text += added;
  if (added.size() > kLongestLine.count || text.size() > kMaxFileSize.count) {
    return fail(Code::kInvalidArgument, "{} would pass its limit of {}, or of {} for a line", file,
                kMaxFileSize, kLongestLine);
  }
  return local_file_system().replace(file, bytes_of(text), Durability::kSynced);
}

}  // namespace stoker
