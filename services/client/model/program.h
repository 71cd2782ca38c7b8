#pragma once

#include "services/client/model/description.h"
#include "services/client/model/zip_archive.h"

namespace stoker::model {

/// Describes an exported program, which is what `torch.export.save` writes. Throws
/// `Json::exception` if its JSON does not have the expected structure.
Result<Description> describe_program(const ZipArchive& zip);

}  // namespace stoker::model
