#pragma once

#include <functional>

#include "cache_service/store/store.h"

namespace stoker::cache {

/// Passes to `keep` each entry of a damaged store that can still be read and passes its check, so
/// that it can be put in a new store. Stops when `keep` returns false. An entry may be passed
/// twice.
void for_each_intact_entry(Store& damaged, const std::function<bool(const PutItem&)>& keep);

}  // namespace stoker::cache
