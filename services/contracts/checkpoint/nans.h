#pragma once

#include <span>

#include "common/bytes.h"
#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// Whether any of these whole elements is a NaN. Infinities are not.
bool has_nan(const Dtype& dtype, ByteView elements);

/// Notes in `layout` that the items at those positions have NaNs, and so have their aliases.
void mark_nans(std::span<const Item> items, std::span<const size_t> positions, Layout& layout);

/// How a `NanSummary` names a key.
uint32_t key_hash(std::string_view key);

/// Sums up what the records of these parts say.
NanSummary summarize_nans(std::span<const Part> parts);

}  // namespace stoker::checkpoint
