#include "services/client/model/inputs.h"

#include <fmt/format.h>

#include <algorithm>

#include "stoker/device.h"

namespace stoker::model {
namespace {

std::span<const int64_t> shape_of(const dlpack::Tensor& view) {
  return {view.shape, static_cast<std::size_t>(view.ndim)};
}

Error refuse(const Input& input, const dlpack::Tensor& given, std::string_view why) {
  return fail(Code::kInvalidArgument, "input {} is {}, and was given {}[{}]{}", input.name,
              input.describe(), data_type_name(given.dtype), fmt::join(shape_of(given), ", "), why);
}

Status check_sizes(const Input& input, const dlpack::Tensor& given, const Bindings& bindings) {
  for (std::size_t axis = 0; axis < input.dimensions.size(); ++axis) {
    const Dimension& dimension = input.dimensions[axis];
    const int64_t size = given.shape[axis];
    const auto expected = dimension.size ? dimension.size->evaluate(bindings) : std::nullopt;
    if (size < dimension.least || size > dimension.most) {
      const std::string_view why =
          size == 1 && dimension.least == 2
              ? "; the compiled code is not known to be right at a size of 1, so export the model "
                "for that size too"
              : "";
      return refuse(input, given, fmt::format(": dimension {} is out of range{}", axis, why));
    }
    if (expected && size != *expected) {
      return refuse(
          input, given,
          fmt::format(": dimension {} must be {}{}", axis, *expected,
                      dimension.size->evaluate() ? "" : " to agree with the other sizes"));
    }
  }
  return {};
}

/// Evaluates the strides that the archive gives. Each of the others, from the last axis to the
/// first, is taken to be the extent of all the dimensions that have a stride so far.
Strides expected_strides(const Input& input, std::span<const int64_t> shape,
                         const Bindings& bindings) {
  Strides strides(shape.size(), -1);
  int64_t covered = 1;
  const auto set_stride = [&](std::size_t axis, int64_t stride) {
    strides[axis] = stride;
    if (int64_t end = 0; !__builtin_mul_overflow(stride, shape[axis], &end)) {
      covered = std::max(covered, end);
    }
  };
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (const auto& stride = input.dimensions[axis].stride) {
      set_stride(axis, stride->evaluate(bindings).value_or(-1));
    }
  }
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (strides[axis] < 0) {
      set_stride(axis, covered);
    }
  }
  return strides;
}

Status check_strides(const Input& input, const dlpack::Tensor& given, const Strides& expected) {
  const auto shape = shape_of(given);
  const Strides strides = given.strides != nullptr
                              ? Strides(given.strides, given.strides + shape.size())
                              : dense_strides(shape);
  for (std::size_t axis = 0; axis < shape.size() && std::ranges::count(shape, 0) == 0; ++axis) {
    if (shape[axis] != 1 && strides[axis] != expected[axis]) {
      return fail(Code::kInvalidArgument,
                  "input {} must have the strides ({}), and was given ({}); {}", input.name,
                  fmt::join(expected, ", "), fmt::join(strides, ", "),
                  expected == dense_strides(shape)
                      ? "make it contiguous"
                      : "lay it out as the example was when the model was exported");
    }
  }
  return {};
}

}  // namespace

std::string Dimension::describe() const {
  std::string name = size ? size->describe() : "?";
  if (size && size->evaluate()) {
    return name;
  }
  return most == Dimension().most ? fmt::format("{} (from {})", name, least)
                                  : fmt::format("{} ({} to {})", name, least, most);
}

std::string Input::describe() const {
  std::vector<std::string> sizes(dimensions.size());
  std::ranges::transform(dimensions, sizes.begin(), &Dimension::describe);
  return fmt::format("{}[{}]", data_type_name(dtype), fmt::join(sizes, ", "));
}

Strides dense_strides(std::span<const int64_t> shape) {
  Strides strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Result<std::vector<Strides>> check_inputs(std::span<const Input> inputs,
                                          std::span<const dlpack::Tensor> given) {
  if (given.size() != inputs.size()) {
    std::vector<std::string> listed;
    for (const Input& input : inputs) {
      listed.push_back(fmt::format("{}: {}", input.name, input.describe()));
    }
    return fail(Code::kInvalidArgument, "it takes {} tensors ({}), and was given {}", inputs.size(),
                fmt::join(listed, "; "), given.size());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (given[i].dtype != inputs[i].dtype ||
        shape_of(given[i]).size() != inputs[i].dimensions.size()) {
      return refuse(inputs[i], given[i], "");
    }
  }
  Bindings bindings;
  // Solve for the dynamic sizes. Two passes are needed, since a size such as s0*s1 can be solved
  // only after a later dimension has given one of its symbols.
  for (std::size_t visit = 0; visit < 2 * inputs.size(); ++visit) {
    const std::size_t i = visit % inputs.size();
    for (std::size_t axis = 0; const Dimension& dimension : inputs[i].dimensions) {
      if (dimension.size) {
        dimension.size->solve(given[i].shape[axis], bindings);
      }
      ++axis;
    }
  }
  std::vector<Strides> strides;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    STOKER_TRY(check_sizes(inputs[i], given[i], bindings));
    strides.push_back(expected_strides(inputs[i], shape_of(given[i]), bindings));
    STOKER_TRY(check_strides(inputs[i], given[i], strides.back()));
  }
  return strides;
}

}  // namespace stoker::model
