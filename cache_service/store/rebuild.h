#pragma once

#include <functional>

#include "cache_service/store/store.h"

namespace stoker::cache {

/// Offers `keep` every entry of a damaged store that can still be read and passes its digest,
/// until `keep` returns false.
void for_each_intact_entry(Store& damaged, const std::function<bool(const PutItem&)>& keep);

}  // namespace stoker::cache
