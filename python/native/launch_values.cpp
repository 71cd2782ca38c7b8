#include "python/native/launch_values.h"

#include <algorithm>
#include <utility>

#include "python/native/text.h"

namespace stoker::python {
namespace {

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  PyErr_Clear();
  raise(fail(Code::kInvalidArgument, format, std::forward<Args>(args)...));
}

std::vector<std::int64_t> to_integers(nb::handle value, std::string_view what) {
  const bool many = nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
  std::vector<std::int64_t> integers;
  for (const nb::handle item : many ? nb::tuple(value) : nb::make_tuple(value)) {
    if (!nb::try_cast(item, integers.emplace_back())) {
      refuse("the {} must be an integer or a tuple of integers, not {}", what,
             nb::repr(value).c_str());
    }
  }
  return integers;
}

std::array<std::uint32_t, 3> to_extents(nb::handle value, std::string_view what) {
  const std::vector<std::int64_t> given = to_integers(value, what);
  std::array<std::uint32_t, 3> extents{1, 1, 1};
  if (given.empty() || given.size() > extents.size() ||
      !std::ranges::all_of(given, std::in_range<std::uint32_t, std::int64_t>)) {
    refuse("the {} must be one to three positive 32-bit integers, not {}", what,
           nb::repr(value).c_str());
  }
  std::ranges::copy(given, extents.begin());
  return extents;
}

/// Takes the bytes and the tensors that `stoker._device.by_value.convert` gives for a struct.
Struct to_struct(nb::handle parts, std::size_t index) {
  Struct whole{std::string(view_of(nb::cast<nb::bytes>(parts[0])))};
  for (const auto [offset, tensor] : nb::cast<nb::dict>(parts[1])) {
    if (!nb::isinstance<Tensor>(tensor)) {
      refuse("argument {} holds a {} where a pointer goes, and not one of the device's tensors",
             index, nb::inst_name(tensor).c_str());
    }
    whole.pointers.emplace(nb::cast<std::size_t>(offset), nb::cast<Tensor>(tensor));
  }
  return whole;
}

}  // namespace

std::chrono::milliseconds to_timeout(nb::handle value) {
  double seconds = 0;
  if (!nb::try_cast(value, seconds) || !(seconds > 0)) {
    refuse("the timeout must be a number of seconds above zero, not {}", nb::repr(value).c_str());
  }
  return std::chrono::ceil<std::chrono::milliseconds>(from_seconds(std::min(seconds, 1e9)));
}

Argument to_argument(nb::handle value, std::size_t index) {
  if (nb::isinstance<Tensor>(value)) {
    return nb::cast<Tensor>(value);
  }
  if (PyFloat_Check(value.ptr())) {
    return PyFloat_AsDouble(value.ptr());
  }
  if (value.is_none()) {
    return nullptr;
  }
  if (nb::isinstance<Temporary>(value)) {
    return nb::cast<Temporary>(value);
  }
  if (PyLong_Check(value.ptr())) {
    int overflow = 0;
    if (const long long number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
        overflow == 0) {
      return number;
    }
    const unsigned long long number = PyLong_AsUnsignedLongLong(value.ptr());
    if (PyErr_Occurred() != nullptr) {
      refuse("argument {} does not fit 64 bits", index);
    }
    return number;
  }
  if (nb::hasattr(value, "__dlpack__")) {
    refuse("argument {} is a {}; copy it to the device with device.tensor(), or pass its item()",
           index, nb::inst_name(value).c_str());
  }
  // NumPy's scalars give their value through `item`.
  if (const nb::object item = nb::hasattr(value, "item") ? value.attr("item")() : nb::none();
      PyLong_Check(item.ptr()) || PyFloat_Check(item.ptr())) {
    return to_argument(item, index);
  }
  const nb::object converted =
      nb::module_::import_("stoker._device.by_value").attr("convert")(value, index);
  return nb::isinstance<nb::tuple>(converted) ? to_struct(converted, index)
                                              : to_argument(converted, index);
}

std::vector<Argument> to_arguments(const nb::args& values) {
  std::vector<Argument> arguments;
  arguments.reserve(values.size());
  for (const nb::handle value : values) {
    arguments.push_back(to_argument(value, arguments.size()));
  }
  return arguments;
}

LaunchOptions to_launch_options(const nb::kwargs& keywords) {
  LaunchOptions options;
  for (const auto [key, value] : keywords) {
    const std::string name = nb::str(key).c_str();
    if (name != "grid" && name != "block" && name != "timeout" && name != "shared_bytes" &&
        name != "stream") {
      refuse("a launch takes grid, block, shared_bytes, timeout and stream, but not {}", name);
    }
    if (value.is_none()) {
      continue;
    }
    if (name == "grid" || name == "block") {
      (name == "grid" ? options.grid : options.block) = to_extents(value, name);
    } else if (name == "timeout") {
      options.timeout = to_timeout(value);
    } else if (name == "stream" && nb::isinstance<Stream>(value)) {
      options.stream = nb::cast<Stream>(value);
    } else if (name == "stream" || !nb::try_cast(value, options.shared_bytes)) {
      refuse("{} cannot be a launch's {}", nb::repr(value).c_str(), name);
    }
  }
  return options;
}

std::vector<std::int64_t> to_shape(nb::handle shape) { return to_integers(shape, "shape"); }

dlpack::DataType to_data_type(nb::handle dtype) {
  const std::string name =
      nb::str(dtype.is_type() ? nb::object(dtype.attr("__name__")) : nb::borrow(dtype)).c_str();
  return unwrap(parse_data_type(name.starts_with("torch.") ? name.substr(6) : name));
}

}  // namespace stoker::python
