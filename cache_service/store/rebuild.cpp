#include "cache_service/store/rebuild.h"

namespace stoker::cache {

void for_each_intact_entry(Store& damaged, const std::function<bool(const PutItem&)>& keep) {
  bool wanted = true;
  const auto visit = [&](std::string_view address, std::string_view record) {
    Entry entry;
    if (!decode(record, entry)) {
      return true;
    }
    const auto fields = damaged.fields(address);
    KeyView key = key_at(address);
    key.fields = fields ? std::string_view(*fields) : "";
    (void)damaged.get(address, entry.size, [&](std::string_view value) {
      wanted = keep({.key = key, .value = value, .pin = entry.pinned, .cost = entry.cost});
    });
    return wanted;
  };
  // A scan stops at the first bad block. Scanning from the other end reaches the entries after it.
  if (!damaged.database().scan(Table::kEntries, "", visit) && wanted) {
    (void)damaged.database().scan_backwards(Table::kEntries, visit);
  }
}

}  // namespace stoker::cache
