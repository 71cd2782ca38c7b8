#include "services/contracts/checkpoint/item.h"

#include <fmt/format.h>
#include <kj/encoding.h>

#include <algorithm>
#include <array>
#include <unordered_set>

#include "common/text.h"

namespace stoker::checkpoint {
namespace {

constexpr std::array<std::string_view, 3> kKindNames = {"tensor", "pickle", "bytes"};

bool is_name(std::string_view text) {
  return text.size() <= kMaxKeySize &&
         (std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; }) ||
          !kj::encodeUtf32(kj::arrayPtr(text.data(), text.size())).hadErrors);
}

bool has_sane_size(const Shape& shape, uint64_t bytes) {
  return shape.size() <= kMaxDimensions && std::ranges::all_of(shape, [&](int64_t size) {
           return size >= 0 && !__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) &&
                  bytes <= kMaxBytes;
         });
}

Status validate_tensor(const Item& item, std::span<const Item> earlier) {
  if (item.dtype == nullptr) {
    return fail(Code::kInvalidArgument, "'{}' has a dtype that checkpoints cannot hold", item.key);
  }
  if (!has_sane_size(item.shape, item.dtype->size)) {
    return fail(Code::kInvalidArgument,
                "'{}' has the shape {}; a tensor may have {} dimensions and 1 PiB at most",
                item.key, to_string(item.shape), kMaxDimensions);
  }
  if (!item.piece.lies_within(item.shape)) {
    return fail(Code::kInvalidArgument, "the piece of '{}' at {} with sizes {} is outside its {}",
                item.key, to_string(item.piece.offsets), to_string(item.piece.sizes),
                to_string(item.shape));
  }
  if (!item.loads_as.empty() &&
      (!is_name(item.loads_as) || item.shape.empty() || item.piece.sizes != item.shape)) {
    return fail(Code::kInvalidArgument,
                "'{}' cannot load as {}: that takes a whole tensor with axes", item.key,
                printable(item.loads_as));
  }
  if (item.alias_of) {
    const Item* target = *item.alias_of < earlier.size() ? &earlier[*item.alias_of] : nullptr;
    if (target == nullptr || !target->is_tensor() || target->dtype != item.dtype ||
        target->piece.sizes != item.piece.sizes || target->loads_as != item.loads_as) {
      return fail(Code::kInvalidArgument,
                  "'{}' can only share the record of an earlier tensor of its dtype and sizes",
                  item.key);
    }
  }
  return {};
}

}  // namespace

bool Box::lies_within(const Shape& shape) const {
  if (offsets.size() != shape.size() || sizes.size() != shape.size()) {
    return false;
  }
  for (size_t d = 0; d < shape.size(); ++d) {
    // An empty shard of an unevenly split tensor may start past the end.
    if (offsets[d] < 0 || offsets[d] > static_cast<int64_t>(kMaxBytes) || sizes[d] < 0 ||
        (sizes[d] > 0 && sizes[d] > shape[d] - offsets[d])) {
      return false;
    }
  }
  return true;
}

uint64_t element_count(const Shape& shape) {
  uint64_t count = 1;
  for (const int64_t size : shape) {
    count *= static_cast<uint64_t>(size);
  }
  return count;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) {
    strides[d - 2] = strides[d - 1] * std::max<int64_t>(shape[d - 1], 1);
  }
  return strides;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string_view to_string(Kind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

Result<Kind> parse_kind(std::string_view name) {
  const auto* found = std::ranges::find(kKindNames, name);
  if (found == kKindNames.end()) {
    return fail(Code::kInvalidArgument, "'{}' is not a kind of item", name);
  }
  return static_cast<Kind>(found - kKindNames.begin());
}

Status validate(std::span<const Item> items) {
  uint64_t total = 0;
  std::unordered_set<std::string_view> whole(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    const Item& item = items[i];
    const bool path_is_text = std::ranges::all_of(item.path, [](const auto& element) {
      const auto* text = std::get_if<std::string>(&element);
      return text == nullptr || is_name(*text);
    });
    if (!is_name(item.key) || !is_name(item.device) || !path_is_text) {
      return fail(Code::kInvalidArgument,
                  "the name of item {}, which starts '{}', is not UTF-8 of {} bytes or fewer", i,
                  printable(std::string_view(item.key).substr(0, 60)), kMaxKeySize);
    }
    if (item.is_tensor()) {
      STOKER_TRY(validate_tensor(item, items.first(i)));
      total += item.tensor_bytes();
    } else if (item.alias_of) {
      return fail(Code::kInvalidArgument, "'{}' is no tensor, so it cannot be an alias", item.key);
    }
    const bool is_whole =
        !item.is_tensor() || (item.piece.sizes == item.shape && item.tensor_bytes() != 0);
    if (is_whole && !item.holder && !whole.insert(item.key).second) {
      return fail(Code::kInvalidArgument, "two things are named '{}'; rename one", item.key);
    }
    if (total > kMaxBytes) {
      return fail(Code::kInvalidArgument, "one rank may save 1 PiB at most");
    }
  }
  return {};
}

}  // namespace stoker::checkpoint
