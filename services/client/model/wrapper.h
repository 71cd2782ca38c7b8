#pragma once

#include "services/client/model/description.h"

namespace stoker::model {

/// Fills in the inputs, outputs and constants from the C++ that AOTInductor generates, which is the
/// only place where a package records them. `description.device` must be set.
Status read_wrapper(std::string_view source, Description& description);

}  // namespace stoker::model
