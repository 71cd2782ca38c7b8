#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::model {

/// The values of a model's dynamic sizes, by their symbols, such as "s0".
using Bindings = std::map<std::string, int64_t>;

/// A size or a stride in terms of the dynamic sizes: a sum of products of integers and symbols.
class Polynomial {
 public:
  explicit Polynomial(int64_t constant) : terms_{{constant, {}}} {}
  /// Makes the dynamic size of that name.
  static Polynomial symbol(std::string_view name);
  /// Parses an expression as Inductor prints it in C++, such as "36L", "s0" or "(-1L) + 2L*s0*s1".
  /// Returns nothing for any other kind of expression.
  static std::optional<Polynomial> parse(std::string_view text);

  /// Returns nothing if a symbol has no value, or the result overflows.
  std::optional<int64_t> evaluate(const Bindings& bindings = {}) const;
  /// If exactly one symbol is unbound and it occurs once, binds it so that the polynomial equals
  /// `value`. The division is truncated, so the caller must still compare the result. Otherwise it
  /// does nothing.
  void solve(int64_t value, Bindings& bindings) const;
  /// Formats it for a message, as in "2*s0 + 1".
  std::string describe() const;

 private:
  struct Term {
    int64_t factor = 1;
    std::vector<std::string> symbols;
  };

  Polynomial() = default;

  std::vector<Term> terms_;
};

/// Parses all of `text` as an integer, which may have C++'s suffix L.
std::optional<int64_t> parse_integer(std::string_view text);
/// Splits `text` at each `separator` that is outside parentheses and braces, and trims the pieces.
std::vector<std::string_view> split_outside_brackets(std::string_view text, char separator);

}  // namespace stoker::model
