#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "services/client/model/inputs.h"

namespace stoker::model {

/// Something that `torch.export` assumed about the inputs' sizes, such as that one is larger than
/// another. The package's code relies on it without checking it, so the client checks it before
/// each call.
class Condition {
 public:
  /// Parses a condition in the form that _model/conditions.py writes. `Corrupt` unless it is well
  /// formed and names only axes that these inputs have. Throws `nlohmann::json::exception` if the
  /// JSON has another structure.
  static Result<Condition> parse(const nlohmann::json& note, std::span<const Input> inputs);

  /// `InvalidArgument` if it does not hold. `given` must have passed `check_inputs`.
  Status check(std::span<const dlpack::Tensor> given) const;

 private:
  struct Size {
    std::size_t input = 0;
    std::size_t axis = 0;
  };
  using Operator = double (*)(double, double);

  /// The condition as Python, for error messages.
  std::string text_;
  /// The expression in postfix order. The condition holds if its value is not zero.
  std::vector<std::variant<double, Size, Operator>> steps_;
};

}  // namespace stoker::model
