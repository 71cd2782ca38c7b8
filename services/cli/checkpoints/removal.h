#pragma once

#include "services/contracts/checkpoint/steps.h"

namespace stoker::checkpoint {

/// Durably removes a step that is in storage, whole or not, because its user has asked for that. It
/// leaves files in the step's folder that are no checkpoint's. Of a link, only the link goes.
Status remove_stored_step(FileSystem& files, const Step& step);

}  // namespace stoker::checkpoint
