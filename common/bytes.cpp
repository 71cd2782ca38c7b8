#include "common/bytes.h"

#include <algorithm>
#include <array>

#include "common/quantity.h"

namespace stoker {

std::string to_string(Bytes size) {
  if (size < kibibytes(1)) {
    return fmt::format("{} B", size.count);
  }
  constexpr std::array kNames{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(size.count) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; ++unit) {
    amount /= 1024;
  }
  return fmt::format("{:.{}g} {}", amount, amount < 999.5 ? 3 : 4, kNames.at(unit));
}

Result<Bytes> parse_bytes(std::string_view text) {
  static constexpr auto kUnits = std::to_array<Unit>({
      {"", 1},
      {"b", 1},  //
      {"k", 0x1p10},
      {"kib", 0x1p10},
      {"kb", 1e3},  //
      {"m", 0x1p20},
      {"mib", 0x1p20},
      {"mb", 1e6},  //
      {"g", 0x1p30},
      {"gib", 0x1p30},
      {"gb", 1e9},  //
      {"t", 0x1p40},
      {"tib", 0x1p40},
      {"tb", 1e12},  //
  });
  if (const auto count = parse_quantity(text, kUnits)) {
    return Bytes{static_cast<std::uint64_t>(*count)};
  }
  return fail(Code::kInvalidArgument, R"("{}" is not a size; write it like "512 MiB" or "10 GB")",
              text);
}

}  // namespace stoker

fmt::appender fmt::formatter<stoker::Bytes>::format(stoker::Bytes size,
                                                    fmt::format_context& context) const {
  const std::string text = stoker::to_string(size);
  return std::copy(text.begin(), text.end(), context.out());
}
