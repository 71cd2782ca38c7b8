#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "services/rpc/access.h"
#include "services/stack/home.h"

/// A stack's own key, in `identity`, and the keys that it lets in, in `allowed_keys`.
namespace stoker {

/// Whose keys are meant. A private stack has one pair of files for all of its daemons. A stager
/// that the system runs has a pair that only its user can read, because the host's key is readable
/// by the whole group `stoker`, and the host's list holds for every user's stager.
enum class KeyOwner : std::uint8_t { kStack, kStager };

inline KeyOwner key_owner(Daemon daemon) {
  return daemon == Daemon::kStager ? KeyOwner::kStager : KeyOwner::kStack;
}

Path identity_file(const Home& home, KeyOwner owner);
/// Reads the stack's key pair, and first makes one if there is none. Any number of processes and
/// hosts may do so at once, and all get the same.
Result<rpc::Identity> identity_of(const Home& home, KeyOwner owner = KeyOwner::kStack);

/// Returns the key in lower case, or nothing unless the text is 64 hexadecimal digits.
std::optional<std::string> parse_key(std::string_view text);

/// A line of `allowed_keys` is `KEY NAME RIGHT[,RIGHT…] [NAMESPACE[,NAMESPACE…]]`.
Result<std::pair<std::string, rpc::Grant>> parse_grant(const std::string& line);
std::string format_grant(const std::string& key, const rpc::Grant& grant);

Path allow_list_file(const Home& home, KeyOwner owner = KeyOwner::kStack);
/// Reads `allowed_keys`. A missing file gives an empty list, and an error names the faulty line.
Result<rpc::AllowList> read_allow_list(const Home& home, KeyOwner owner = KeyOwner::kStack);
/// Sets or removes one key's line, and keeps the others and the comments.
Status edit_allow_list(const Home& home, const std::string& key,
                       const std::optional<rpc::Grant>& grant, KeyOwner owner = KeyOwner::kStack);

/// The keys that a daemon lets in. For a stager of the system, they are those of its own list and,
/// if its user may read that, of the host's.
Result<rpc::AllowList> keys_admitted_by(const Home& home, Daemon daemon);

}  // namespace stoker
