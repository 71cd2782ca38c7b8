#pragma once

#include "services/client/model/description.h"

namespace stoker::model {

/// Fills in the description's inputs, outputs and constants by reading the package's *wrapper*, the
/// C++ source that AOTInductor generates. A package records them nowhere else. `description.device`
/// must already be set. `Corrupt` if the source has a check that cannot be understood.
Status read_wrapper(std::string_view source, Description& description);

}  // namespace stoker::model
