#include "cache_service/store/selection.h"

#include <algorithm>

namespace stoker::cache {
namespace {

constexpr std::size_t kMostScanned = 16384;
constexpr Bytes kMostValues = mebibytes(256);

}  // namespace

Result<Page> read_page(Store& store, const Selection& selection, std::string_view cursor) {
  const std::string range =
      selection.space.empty() ? "" : address_of({selection.space, selection.prefix});
  Page page;
  std::size_t scanned = 0;
  Bytes values;
  STOKER_TRY(store.scan(
      std::max<std::string_view>(range, cursor), [&](std::string_view address, const Entry& entry) {
        if (!address.starts_with(range)) {
          return false;
        }
        if (page.entries.size() == kMaxBatch || ++scanned > kMostScanned || values > kMostValues) {
          page.next = address;
          return false;
        }
        if (selection.matches(key_at(address))) {
          page.entries.emplace_back(address, entry);
          values += entry.size;
        }
        return true;
      }));
  return page;
}

}  // namespace stoker::cache
