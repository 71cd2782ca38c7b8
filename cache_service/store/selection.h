#pragma once

#include <string>
#include <vector>

#include "cache_service/store/store.h"

namespace stoker::cache {

/// The entries whose keys start with `prefix`, in one namespace or, if that is empty, in all.
struct Selection {
  std::string_view space;
  std::string_view prefix;

  bool matches(const KeyView& key) const {
    return (space.empty() || key.space == space) && key.name.starts_with(prefix);
  }
};

struct Page {
  std::vector<std::pair<std::string, Entry>> entries;
  /// The cursor of the next page, or empty after the last.
  std::string next;
};

/// A bounded amount of a selection, which may be none of it even though more follows.
Result<Page> read_page(Store& store, const Selection& selection, std::string_view cursor);

}  // namespace stoker::cache
