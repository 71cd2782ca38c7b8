#pragma once

#include <span>

#include "common/bytes.h"
#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// Whether any of the elements is a NaN. Infinities do not count. `elements` must not start or end
/// in the middle of an element.
bool has_nan(const Dtype& dtype, ByteView elements);

/// Notes in `layout` that the items at those positions have NaNs, and so have their aliases.
void mark_nans(std::span<const Item> items, std::span<const size_t> positions, Layout& layout);

/// Returns the number that stands for a tensor's key in a `NanSummary`.
uint32_t key_hash(std::string_view key);

/// Summarizes the NaNs that `mark_nans` has noted in these parts. It reads no tensor data.
NanSummary summarize_nans(std::span<const Part> parts);

}  // namespace stoker::checkpoint
