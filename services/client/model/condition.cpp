#include "services/client/model/condition.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "common/json.h"
#include "common/text.h"

namespace stoker::model {
namespace {

template <class Function>
double apply(double left, double right) {
  return static_cast<double>(Function()(left, right));
}

/// The operators, with the meanings that they have in Python. They work on doubles, which represent
/// exactly any size, or product of sizes, that could fit in memory.
const auto& operators() {
  static const std::map<std::string, double (*)(double, double)> kOperators{
      {"+", apply<std::plus<>>},
      {"-", apply<std::minus<>>},
      {"*", apply<std::multiplies<>>},
      {"/", apply<std::divides<>>},
      {"//", [](double left, double right) { return std::floor(left / right); }},
      {"%", [](double left, double right) { return left - (right * std::floor(left / right)); }},
      {"**", [](double left, double right) { return std::pow(left, right); }},
      {"min", [](double left, double right) { return std::min(left, right); }},
      {"max", [](double left, double right) { return std::max(left, right); }},
      {"==", apply<std::equal_to<>>},
      {"!=", apply<std::not_equal_to<>>},
      {"<", apply<std::less<>>},
      {"<=", apply<std::less_equal<>>},
      {">", apply<std::greater<>>},
      {">=", apply<std::greater_equal<>>}};
  return kOperators;
}

}  // namespace

Result<Condition> Condition::parse(const nlohmann::json& note, std::span<const Input> inputs) {
  Condition condition;
  condition.text_ = printable(note.at("text").get<std::string>());
  Error damaged = fail(Code::kCorrupt, "its condition `{}` is damaged", condition.text_);
  std::size_t values = 0;
  for (const nlohmann::json& step : note.at("steps")) {
    if (step.is_string()) {
      const auto found = operators().find(step.get<std::string>());
      if (found == operators().end() || values < 2) {
        return damaged;
      }
      condition.steps_.emplace_back(found->second);
      --values;
      continue;
    }
    if (step.is_array()) {
      if (!step.at(0).is_number_unsigned() || !step.at(1).is_number_unsigned()) {
        return damaged;
      }
      const Size size{step[0].get<std::size_t>(), step[1].get<std::size_t>()};
      if (size.input >= inputs.size() || size.axis >= inputs[size.input].dimensions.size()) {
        return damaged;
      }
      condition.steps_.emplace_back(size);
    } else {
      condition.steps_.emplace_back(step.get<double>());
    }
    ++values;
  }
  if (values != 1) {
    return damaged;
  }
  return condition;
}

Status Condition::check(std::span<const dlpack::Tensor> given) const {
  std::vector<double> values;
  for (const auto& step : steps_) {
    if (const auto* const number = std::get_if<double>(&step)) {
      values.push_back(*number);
    } else if (const auto* const size = std::get_if<Size>(&step)) {
      values.push_back(static_cast<double>(given[size->input].shape[size->axis]));
    } else {
      const double right = values.back();
      values.pop_back();
      values.back() = std::get<Operator>(step)(values.back(), right);
    }
  }
  if (values.back() == 0) {
    return fail(Code::kInvalidArgument,
                "it was exported for inputs where {}, and these are not such; export it again with "
                "an example like them",
                text_);
  }
  return {};
}

}  // namespace stoker::model
