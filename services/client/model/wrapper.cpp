#include "services/client/model/wrapper.h"

#include <algorithm>
#include <map>

#include "common/text.h"
#include "services/contracts/device/layout.h"
#include "services/contracts/device/model_frame.h"
#include "stoker/device.h"

namespace stoker::model {
namespace {

constexpr std::size_t kMaxTensors = 100'000;
constexpr auto kNowhere = std::string_view::npos;

/// Returns the text between the first `opening` and the next `closing`, if both are there.
std::optional<std::string_view> between(std::string_view text, std::string_view opening,
                                        std::string_view closing) {
  const std::size_t start = text.find(opening);
  const std::size_t end = start != kNowhere ? text.find(closing, start + opening.size()) : kNowhere;
  if (end == kNowhere) {
    return std::nullopt;
  }
  return text.substr(start + opening.size(), end - start - opening.size());
}

std::vector<std::string_view> items_in_braces(std::string_view text) {
  auto items = split_outside_brackets(between(text, "{", "}").value_or(""), ',');
  if (!items.empty() && items.back().empty()) {
    // A single item has a trailing comma, as in Python: "{s0, }".
    items.pop_back();
  }
  return items;
}

Error unreadable(std::string_view line) {
  return fail(Code::kCorrupt, "its generated code is damaged, or of an unknown kind, at `{}`",
              printable(line.substr(0, 200)));
}

/// Returns the string that follows `opening`. Inductor writes a long one as several raw literals in
/// a row.
std::string raw_strings_after(std::string_view source, std::string_view opening) {
  std::string joined;
  const std::size_t start = source.find(opening);
  source = start != kNowhere ? trim(source.substr(start + opening.size())) : "";
  while (source.starts_with("R\"(")) {
    const std::string_view piece = between(source, "R\"(", ")\"").value_or(source);
    joined += piece;
    source = trim(source.substr(std::min(source.size(), piece.size() + 5)));
  }
  return joined;
}

/// Reads the wrapper line by line, and collects what it says about tensors. Each method returns
/// false for a line that it cannot understand. The client makes the wrapper's checks in its place,
/// so ignoring such a line would silently skip a check.
class WrapperReader {
 public:
  explicit WrapperReader(Description& description) : description_(description) {}

  bool read(std::string_view line) {
    if (line.starts_with("inputs_info_[")) {
      const std::string name(between(line, "\"", "\"").value_or(""));
      places_[name] = description_.inputs.size();
      description_.inputs.push_back({.name = std::to_string(description_.inputs.size())});
    } else if (line.starts_with("outputs_info_[")) {
      ++description_.outputs;
    } else if (line.starts_with("constants_info_[")) {
      return read_constant(line);
    } else if (const auto call = between(line, "assert_size_stride(", ", \"input\"")) {
      return read_assertion(split_outside_brackets(*call, ','));
    } else if (line.starts_with("int32_t ")) {
      return read_type(line);
    } else if (line.starts_with("int64_t ")) {
      read_symbol(line);
    } else if (line.starts_with("AOTI_NOINLINE static ") || line.starts_with("static bool ")) {
      in_input_check_ = line.starts_with("AOTI_NOINLINE static void check_input_");
    } else if (line.starts_with("if")) {
      const std::string_view condition = between(line, "if (", ") {").value_or("");
      const bool checks_input = in_input_check_ || condition.find("_size[") != kNowhere ||
                                condition.find("_stride[") != kNowhere;
      return !checks_input || read_check(condition);
    }
    return true;
  }

  /// Stores the constants, except for the folded ones, which the model computes for itself.
  Status finish() {
    for (Found& found : constants_) {
      if (found.is_opaque && !description_.embeds_weights) {
        return fail(Code::kUnsupported,
                    "its weight {} is in oneDNN's own layout; build it without "
                    "freezing",
                    printable(found.constant.name));
      }
      if (!found.is_folded) {
        description_.constants.push_back(std::move(found.constant));
      }
    }
    return {};
  }

 private:
  struct Found {
    Constant constant;
    bool is_folded = false;
    bool is_opaque = false;
  };

  static bool read_numbers(std::string_view text, std::vector<int64_t>& numbers) {
    numbers.clear();
    for (const std::string_view item : items_in_braces(text)) {
      numbers.push_back(parse_integer(item).value_or(-1));
    }
    return std::ranges::all_of(numbers, [](int64_t number) { return number >= 0; });
  }

  bool read_constant(std::string_view line) {
    const std::string_view field = between(line, "].", " = ").value_or("");
    const std::string_view value = between(line, " = ", ";").value_or("");
    if (field == "name") {
      constants_.push_back({{.name = std::string(between(value, "\"", "\"").value_or(""))}});
    }
    if (constants_.empty() || constants_.size() > kMaxTensors) {
      return false;
    }
    auto& [constant, is_folded, is_opaque] = constants_.back();
    const int64_t number = parse_integer(value).value_or(-1);
    if (field == "dtype") {
      // An unknown type is not an error yet. It matters only if Stoker must pass the tensor to the
      // model, which `check_constant` sees to.
      const auto dtype = parse_data_type(between(line, "cached_torch_dtype_", ";").value_or(""));
      constant.dtype = dtype ? *dtype : dlpack::DataType{.bits = 0};
    } else if (field == "device_type") {
      constant.on_host = value.ends_with("_cpu");
    } else if (field == "offset") {
      constant.offset = number;
      return number >= 0;
    } else if (field == "data_size") {
      constant.size = {static_cast<uint64_t>(number)};
      return number >= 0 && number < int64_t{1} << 44;
    } else if (field == "from_folded") {
      is_folded = value == "true";
    } else if (field == "type") {
      constant.is_state = !value.ends_with("::Parameter)");
    } else if (field == "layout") {
      is_opaque = !value.ends_with("_strided)");
    } else if (field == "shape" || field == "stride") {
      return read_numbers(value, field == "shape" ? constant.shape : constant.strides);
    }
    return true;
  }

  Input* input_named(std::optional<std::string_view> name) {
    const auto place = places_.find(name.value_or("?"));
    return place != places_.end() ? &description_.inputs[place->second] : nullptr;
  }

  /// Finds the dimension that `text` names, as "NAME_size[AXIS]" or "NAME_stride[AXIS]" according
  /// to `suffix`. Returns null if it names none.
  Dimension* dimension_in(std::string_view text, std::string_view suffix) {
    Input* const input = input_named(between(text, "", suffix));
    const int64_t axis = parse_integer(between(text, suffix, "]").value_or("")).value_or(-1);
    if (input == nullptr || !text.ends_with(']') || axis < 0 ||
        std::cmp_greater_equal(axis, agent::kMaxDimensions)) {
      return nullptr;
    }
    const auto index = static_cast<std::size_t>(axis);
    input->dimensions.resize(std::max(input->dimensions.size(), index + 1));
    return &input->dimensions[index];
  }

  bool read_type(std::string_view line) {
    if (Input* const input = input_named(between(line, "int32_t ", "_expected_device_type = "))) {
      input->on_device = description_.device == "cpu" || !line.ends_with(" 0;");
    }
    Input* const input = input_named(between(line, "int32_t ", "_expected_dtype = "));
    const auto dtype = parse_data_type(between(line, "aoti_torch_dtype_", "(").value_or(""));
    if (input != nullptr && dtype) {
      input->dtype = *dtype;
    }
    return input == nullptr || dtype.ok();
  }

  /// Reads a line that defines a dynamic size, such as "int64_t s0 = NAME_size[0];".
  void read_symbol(std::string_view line) {
    Dimension* const dimension = dimension_in(between(line, " = ", ";").value_or(""), "_size[");
    if (dimension != nullptr && !dimension->size) {
      // For a size such as 2*s0, the line defines a variable that is not a symbol. Parsing then
      // fails, and leaves the size unknown.
      dimension->size = Polynomial::parse(between(line, "int64_t ", " = ").value_or(""));
    }
  }

  /// Reads the condition under which the wrapper refuses an input: "36 != NAME_size[1]", "8 !=
  /// NAME_stride[2]", "NAME_size[0] < 2" or "NAME_size[0] > 16".
  bool read_check(std::string_view condition) {
    const auto words = split_outside_brackets(condition, ' ');
    if (words.size() != 3) {
      return false;
    }
    if (words[1] == "!=") {
      return read_inequality(words[0], words[2]);
    }
    const auto bound = parse_integer(words[2]);
    Dimension* const dimension = dimension_in(words[0], "_size[");
    if (!bound || dimension == nullptr) {
      return false;
    }
    if (words[1] == "<") {
      dimension->least = *bound;
    } else if (words[1] == ">") {
      dimension->most = *bound;
    }
    return words[1] == "<" || words[1] == ">";
  }

  bool read_inequality(std::string_view expected, std::string_view actual) {
    const auto value = parse_integer(expected);
    // The checks of type and device compare with variables, whose values `read_type` has already
    // read.
    if (!value) {
      return expected.ends_with("_expected_dtype") || expected.ends_with("_expected_device_type");
    }
    if (Dimension* const sized = dimension_in(actual, "_size[")) {
      sized->size = Polynomial(*value);
    } else if (Dimension* const strided = dimension_in(actual, "_stride[")) {
      strided->stride = Polynomial(*value);
    } else {
      return false;
    }
    return true;
  }

  /// Reads the arguments of `assert_size_stride`, such as "NAME", "{s0, 36L}" and "{36L, 1L}".
  bool read_assertion(const std::vector<std::string_view>& arguments) {
    if (arguments.size() != 3) {
      return false;
    }
    Input* const input = input_named(arguments[0]);
    if (input == nullptr) {
      return true;  // It is an input of a nested graph, such as a branch of `torch.cond`.
    }
    const auto sizes = items_in_braces(arguments[1]);
    const auto strides = items_in_braces(arguments[2]);
    if (sizes.size() != strides.size() || sizes.size() > agent::kMaxDimensions) {
      return false;
    }
    input->dimensions.resize(std::max(input->dimensions.size(), sizes.size()));
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      Dimension& dimension = input->dimensions[axis];
      dimension.size = Polynomial::parse(sizes[axis]);
      dimension.stride = Polynomial::parse(strides[axis]);
      if (!dimension.size || !dimension.stride) {
        return false;
      }
    }
    return true;
  }

  Description& description_;
  /// The index of each input, by its name in the wrapper.
  std::map<std::string, std::size_t, std::less<>> places_;
  std::vector<Found> constants_;
  /// Whether the lines are those of a function that checks one input.
  bool in_input_check_ = false;
};

}  // namespace

Status read_wrapper(std::string_view source, Description& description) {
  const auto base =
      split_outside_brackets(between(source, ": AOTInductorModelBase(", ") {").value_or(""), ',');
  if (base.size() != 6) {
    return unreadable("AOTInductorModelBase");
  }
  description.embeds_weights = base[5] == "true";
  description.input_tree = raw_strings_after(source, "in_spec_ =");
  description.output_tree = raw_strings_after(source, "out_spec_ =");

  WrapperReader reader(description);
  for (std::string_view rest = source; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    if (!reader.read(trim(line)) || description.inputs.size() > kMaxTensors ||
        description.outputs > kMaxTensors) {
      return unreadable(trim(line));
    }
  }
  if (parse_integer(base[0]) != std::ssize(description.inputs) ||
      parse_integer(base[1]) != description.outputs) {
    return unreadable("inputs_info_");
  }
  return reader.finish();
}

}  // namespace stoker::model
