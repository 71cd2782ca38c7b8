#include "services/contracts/compile/record.h"

#include <bit>
#include <cstdint>
#include <cstring>

namespace stoker::compile {
namespace {

static_assert(std::endian::native == std::endian::little);

std::string heading(std::string_view tag) { return fmt::format("stoker {}\n", tag); }

void append_number(std::string& record, std::uint64_t number) {
  record.append(reinterpret_cast<const char*>(&number), sizeof number);
}

bool take_number(std::string_view& record, std::uint64_t& number) {
  if (record.size() < sizeof number) {
    return false;
  }
  std::memcpy(&number, record.data(), sizeof number);
  record.remove_prefix(sizeof number);
  return true;
}

}  // namespace

std::string pack_record(std::string_view tag, std::span<const std::string> fields) {
  std::string record = heading(tag);
  append_number(record, fields.size());
  for (const std::string& field : fields) {
    append_number(record, field.size());
    record += field;
  }
  return record;
}

Result<std::vector<std::string_view>> unpack_record(std::string_view tag, std::string_view record) {
  const std::string expected = heading(tag);
  if (!record.starts_with(expected)) {
    return fail(Code::kCorrupt, "the data is not in the format \"stoker {}\"", tag);
  }
  record.remove_prefix(expected.size());
  std::vector<std::string_view> fields;
  std::uint64_t count = 0;
  std::uint64_t size = 0;
  const bool counted = take_number(record, count);
  while (fields.size() < count && take_number(record, size) && size <= record.size()) {
    fields.push_back(record.substr(0, size));
    record.remove_prefix(size);
  }
  if (!counted || fields.size() != count || !record.empty()) {
    return fail(Code::kCorrupt, "the \"stoker {}\" data is truncated or damaged", tag);
  }
  return fields;
}

}  // namespace stoker::compile
