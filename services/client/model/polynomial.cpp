#include "services/client/model/polynomial.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "common/text.h"

namespace stoker::model {
namespace {

constexpr std::size_t kLongestText = 1024;

bool is_symbol(std::string_view text) {
  return !text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0 &&
         std::ranges::all_of(text, [](unsigned char c) { return std::isalnum(c) != 0; });
}

/// Strips the cast or the parentheses that Inductor prints around a single factor.
std::string_view bare(std::string_view text) {
  for (const std::string_view opening : {"static_cast<int64_t>(", "("}) {
    if (text.starts_with(opening) && text.ends_with(')')) {
      text = text.substr(opening.size(), text.size() - opening.size() - 1);
    }
  }
  return text;
}

}  // namespace

std::optional<int64_t> parse_integer(std::string_view text) {
  text = trim(text);
  while (text.ends_with('L')) {
    text.remove_suffix(1);
  }
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

std::vector<std::string_view> split_outside_brackets(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  std::size_t start = 0;
  int64_t depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    depth += text[i] == '(' || text[i] == '{' ? 1 : text[i] == ')' || text[i] == '}' ? -1 : 0;
    if (text[i] == separator && depth == 0) {
      pieces.push_back(trim(text.substr(start, i - start)));
      start = i + 1;
    }
  }
  if (const std::string_view last = trim(text.substr(start)); !last.empty() || !pieces.empty()) {
    pieces.push_back(last);
  }
  return pieces;
}

Polynomial Polynomial::symbol(std::string_view name) {
  Polynomial size;
  size.terms_.push_back({1, {std::string(name)}});
  return size;
}

std::optional<Polynomial> Polynomial::parse(std::string_view text) {
  if (text.size() > kLongestText) {
    return std::nullopt;
  }
  Polynomial sum;
  for (const std::string_view product : split_outside_brackets(text, '+')) {
    Term& term = sum.terms_.emplace_back();
    std::vector<std::string_view> factors = split_outside_brackets(product, '*');
    if (factors.empty()) {
      return std::nullopt;
    }
    for (std::size_t i = 0; i < factors.size(); ++i) {
      const std::string_view factor = bare(factors[i]);
      const auto inner = split_outside_brackets(factor, '*');
      if (const auto number = parse_integer(factor)) {
        if (__builtin_mul_overflow(term.factor, *number, &term.factor)) {
          return std::nullopt;
        }
      } else if (is_symbol(factor)) {
        term.symbols.emplace_back(factor);
      } else if (inner.size() > 1) {
        factors.insert(factors.end(), inner.begin(), inner.end());
      } else {
        return std::nullopt;
      }
    }
  }
  return sum.terms_.empty() ? std::nullopt : std::optional(sum);
}

std::optional<int64_t> Polynomial::evaluate(const Bindings& bindings) const {
  int64_t sum = 0;
  for (const Term& term : terms_) {
    int64_t product = term.factor;
    for (const std::string& symbol : term.symbols) {
      const auto bound = bindings.find(symbol);
      if (bound == bindings.end() || __builtin_mul_overflow(product, bound->second, &product)) {
        return std::nullopt;
      }
    }
    if (__builtin_add_overflow(sum, product, &sum)) {
      return std::nullopt;
    }
  }
  return sum;
}

void Polynomial::solve(int64_t value, Bindings& bindings) const {
  std::vector<std::string> unknown;
  for (const Term& term : terms_) {
    std::ranges::copy_if(term.symbols, std::back_inserter(unknown),
                         [&](const std::string& symbol) { return !bindings.contains(symbol); });
  }
  if (unknown.size() != 1) {
    return;
  }
  int64_t& symbol = bindings[unknown[0]];
  const auto at_zero = evaluate(bindings);
  symbol = 1;
  const auto at_one = evaluate(bindings);
  int64_t slope = 0;
  int64_t rise = 0;
  if (!at_zero || !at_one || __builtin_sub_overflow(*at_one, *at_zero, &slope) || slope == 0 ||
      __builtin_sub_overflow(value, *at_zero, &rise) || rise == INT64_MIN) {
    bindings.erase(unknown[0]);
  } else {
    symbol = rise / slope;
  }
}

std::string Polynomial::describe() const {
  std::vector<std::string> products;
  for (const Term& term : terms_) {
    std::vector<std::string> factors = term.symbols;
    if (term.factor != 1 || factors.empty()) {
      factors.insert(factors.begin(), std::to_string(term.factor));
    }
    products.push_back(fmt::format("{}", fmt::join(factors, "*")));
  }
  return fmt::format("{}", fmt::join(products, " + "));
}

}  // namespace stoker::model
