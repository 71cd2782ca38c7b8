#pragma once

#include <string>
#include <vector>

#include "cache_service/store/store.h"

namespace stoker::cache {

/// Selects the entries whose keys start with `prefix`, in the namespace `space`, or in every
/// namespace if that is empty. It borrows both strings.
struct Selection {
  std::string_view space;
  std::string_view prefix;

  bool matches(const KeyView& key) const {
    return (space.empty() || key.space == space) && key.name.starts_with(prefix);
  }
};

struct Page {
  /// The entries with their addresses, in order of address.
  std::vector<std::pair<std::string, Entry>> entries;
  /// The cursor for the next page, or empty if this is the last.
  std::string next;
};

/// Reads the page that starts at `cursor`, which is empty for the first. The work for one page is
/// bounded, so a page may have no entries even though more follow.
Result<Page> read_page(Store& store, const Selection& selection, std::string_view cursor);

}  // namespace stoker::cache
