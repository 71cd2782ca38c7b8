#pragma once

#include "services/client/model/description.h"
#include "services/client/model/zip_archive.h"

namespace stoker::model {

/// An open .pt2 file.
struct Archive {
  ZipArchive zip;
  Description description;
};

/// Reads a package or an exported program. Nothing in it is run, unpickled or extracted, and one
/// that would need unpickling is `Unsupported`. Errors speak of the archive as "it".
Result<Archive> open_archive(const Path& path);

/// `Unsupported` unless AOTInductor compiles for a device of that `DeviceInfo::target`.
Status check_runs_models(std::string_view target);
/// `Unsupported`, naming both, unless a package can run on such a device.
Status check_device(const Description& package, std::string_view target);
/// The same for the host's `processor`, which is written as `Description`'s.
Status check_processor(const Description& package, std::string_view processor);

/// Refuses a package with dynamic sizes that does not say what its code assumes of them. Such code
/// can give a wrong result for, say, a size that is not a multiple of 4.
Status check_sizes_can_be_checked(const Description& package);

}  // namespace stoker::model
