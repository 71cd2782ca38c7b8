#include "cache_service/store/records.h"

#include "services/contracts/cache/packing.h"

namespace stoker::cache {
namespace {

using U64 = std::uint64_t;

bool whole(const Unpacker& in) { return in.ok() && in.at_end(); }

}  // namespace

std::string address_of(const KeyView& key) {
  return Packer().raw(key.space).raw(":").raw(key.name).take();
}

KeyView key_at(std::string_view address) {
  const std::size_t colon = address.find(':');
  return {address.substr(0, colon), address.substr(colon + 1)};
}

std::string encode(const Entry& entry) {
  return Packer()
      .digest(entry.digest)
      .number(entry.checksum)
      .number(entry.size.count)
      .number(entry.created)
      .number(entry.used)
      .number(static_cast<U64>(entry.cost.count()))
      .number(static_cast<std::uint32_t>(entry.fields_size.count))
      .number(static_cast<std::uint8_t>(entry.pinned))
      .raw(entry.embedded)
      .take();
}

bool decode(std::string_view bytes, Entry& entry) {
  Unpacker in(bytes);
  entry = {.digest = in.digest(),
           .checksum = in.number<U64>(),
           .size = {in.number<U64>()},
           .created = in.number<U64>(),
           .used = in.number<U64>(),
           .cost = std::chrono::milliseconds(in.number<U64>()),
           .fields_size = {in.number<std::uint32_t>()},
           .pinned = in.number<std::uint8_t>() != 0,
           .embedded = std::string(in.rest())};
  return in.ok() && entry.size.count <= kMaxValueSize;
}

std::string encode(const BlobReference& reference) {
  return Packer().number(reference.count).number(reference.stored_size.count).take();
}

bool decode(std::string_view bytes, BlobReference& reference) {
  Unpacker in(bytes);
  reference = {.count = in.number<U64>(), .stored_size = {in.number<U64>()}};
  return whole(in);
}

std::string encode(const Totals& totals) {
  return Packer()
      .number(totals.entries)
      .number(totals.pinned)
      .number(totals.value_size.count)
      .number(totals.stored_size.count)
      .number(totals.garbage.count)
      .number(totals.last_stamp)
      .take();
}

bool decode(std::string_view bytes, Totals& totals) {
  Unpacker in(bytes);
  totals = {.entries = in.number<U64>(),
            .pinned = in.number<U64>(),
            .value_size = {in.number<U64>()},
            .stored_size = {in.number<U64>()},
            .garbage = {in.number<U64>()},
            .last_stamp = in.number<U64>()};
  return whole(in);
}

std::string encode(Stamp stamp) { return Packer().number(stamp).take(); }

bool decode(std::string_view bytes, Stamp& stamp) {
  Unpacker in(bytes);
  stamp = in.number<U64>();
  return whole(in);
}

}  // namespace stoker::cache
