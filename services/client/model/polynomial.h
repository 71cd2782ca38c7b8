#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace stoker::model {

/// The values of a model's dynamic sizes.
using Bindings = std::map<std::string, int64_t>;

/// A size or stride: a sum of products of whole numbers and symbols.
class Polynomial {
 public:
  explicit Polynomial(int64_t constant) : terms_{{constant, {}}} {}
  /// Reads the likes of "36L", "s0" and "(-1L) + 2L*s0*s1". Empty for anything else.
  static std::optional<Polynomial> parse(std::string_view text);

  /// Empty if a symbol has no value, or on overflow.
  std::optional<int64_t> evaluate(const Bindings& bindings = {}) const;
  /// If it is linear in one symbol that has no value yet, gives that the one which comes nearest to
  /// making it `value`.
  void solve(int64_t value, Bindings& bindings) const;
  /// "2*s0 + 1".
  std::string describe() const;

 private:
  struct Term {
    int64_t factor = 1;
    std::vector<std::string> symbols;
  };

  Polynomial() = default;

  std::vector<Term> terms_;
};

/// All of `text` as a number, with or without the L of C++.
std::optional<int64_t> parse_integer(std::string_view text);
/// The trimmed pieces of `text` between each `separator` that no bracket encloses.
std::vector<std::string_view> split_outside_brackets(std::string_view text, char separator);

}  // namespace stoker::model
