#include "services/stack/user.h"

#include <pwd.h>

#include <array>

#include "common/process/subprocess.h"

namespace stoker {

std::string user_name(uid_t user) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> text{};
  ::getpwuid_r(user, &entry, text.data(), text.size(), &found);
  return found != nullptr ? found->pw_name : std::to_string(user);
}

Result<Path> default_home_root() {
  if (const auto state = environment_variable("XDG_STATE_HOME")) {
    return Path(*state) / "stoker";
  }
  if (const auto home = environment_variable("HOME")) {
    return Path(*home) / ".local/state/stoker";
  }
  return fail(Code::kInvalidArgument, "there is no home folder; set STOKER_HOME");
}

}  // namespace stoker
