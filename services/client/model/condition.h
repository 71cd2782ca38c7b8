#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "services/client/model/inputs.h"

namespace stoker::model {

/// Something that export assumed of the inputs' sizes, such as that one is larger than another. A
/// package's code relies on it, and does not check it.
class Condition {
 public:
  /// Reads one as `stoker model build` writes it. `Corrupt` unless it is well formed and names only
  /// axes that these inputs have. Throws `nlohmann::json::exception` for JSON of another shape.
  static Result<Condition> parse(const nlohmann::json& note, std::span<const Input> inputs);

  /// `InvalidArgument` if it does not hold. `given` must have passed `check_inputs`.
  Status check(std::span<const dlpack::Tensor> given) const;

 private:
  struct Size {
    std::size_t input = 0;
    std::size_t axis = 0;
  };
  using Operator = double (*)(double, double);

  std::string text_;
  /// In postfix order.
  std::vector<std::variant<double, Size, Operator>> steps_;
};

}  // namespace stoker::model
