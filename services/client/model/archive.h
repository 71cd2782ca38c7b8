#pragma once

#include "services/client/model/description.h"
#include "services/client/model/zip_archive.h"

namespace stoker::model {

/// An open .pt2 file. It is either an *exported program*, which `torch.export.save` wrote and which
/// must still be compiled, or a *package*, which AOTInductor compiled and which can run.
struct Archive {
  ZipArchive zip;
  Description description;
};

/// Opens and describes an archive, without running, unpickling or extracting anything in it. One
/// that would need unpickling is `Unsupported`, and a damaged one is `Corrupt`. Errors call the
/// archive "it", so the caller should prefix them with its name.
Result<Archive> open_archive(const Path& path);

/// `Unsupported` unless models can run on a device with that `DeviceInfo::target`.
Status check_runs_models(std::string_view target);
/// `Unsupported` unless the package was built for `target`. The error names both.
Status check_device(const Description& package, std::string_view target);
/// `Unsupported` unless `processor` has every extension that the package needs. It has the form of
/// `Description::processor`.
Status check_processor(const Description& package, std::string_view processor);

}  // namespace stoker::model
