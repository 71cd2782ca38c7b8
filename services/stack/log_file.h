#pragma once

#include "common/fd.h"
#include "common/files/file_system.h"

namespace stoker {

/// Opens a private daemon's log for appending. One that has passed 16 MiB is first renamed to end
/// in ".1", replacing the last such file.
Result<Fd> open_log(const Path& path);

}  // namespace stoker
