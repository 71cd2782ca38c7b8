#pragma once

#include <sys/types.h>

#include <string>

#include "common/files/file_system.h"

namespace stoker {

/// Returns a user's login name, or the number if there is none. It may wait for a name service.
std::string user_name(uid_t user);

/// Returns where this user's home is when STOKER_HOME is unset.
Result<Path> default_home_root();

}  // namespace stoker
