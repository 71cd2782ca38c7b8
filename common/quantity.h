#pragma once

#include <optional>
#include <span>
#include <string_view>

namespace stoker {

struct Unit {
  /// In lower case. An empty name accepts a bare number.
  std::string_view name;
  double factor;
};

/// Reads a non-negative number and one of `units`, in any letter case, and multiplies them.
/// Empty if the text is something else, or the product does not fit 63 bits.
std::optional<double> parse_quantity(std::string_view text, std::span<const Unit> units);

}  // namespace stoker
