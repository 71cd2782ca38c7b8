#pragma once

#include "services/client/model/description.h"
#include "services/client/model/zip_archive.h"

namespace stoker::model {

/// Describes what `torch.export.save` wrote. Throws `Json::exception` if its JSON is not as that
/// writes it.
Result<Description> describe_program(const ZipArchive& zip);

}  // namespace stoker::model
