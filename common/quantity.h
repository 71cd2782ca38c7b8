#pragma once

#include <optional>
#include <span>
#include <string_view>

namespace stoker {

/// A suffix that a number may have, such as "ms", and what it multiplies the number by.
struct Unit {
  /// The suffix, in lower case. An empty one accepts a bare number.
  std::string_view name;
  double factor;
};

/// Reads a non-negative number and one of `units`, in any letter case, and multiplies them.
/// Empty if the text is something else, or the product does not fit 63 bits.
std::optional<double> parse_quantity(std::string_view text, std::span<const Unit> units);

}  // namespace stoker
