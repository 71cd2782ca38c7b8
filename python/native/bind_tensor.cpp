#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/native/dlpack_capsule.h"
#include "python/native/launch_values.h"

namespace stoker::python {
namespace {

using namespace nb::literals;
using Pair = std::pair<int, int>;

bool is_remote(const Tensor& tensor) {
  return tensor.describe().device.device_type == dlpack::DeviceType::kExtension;
}

/// Returns the DLPack device on which the tensor's exports lie. For a tensor on another host that
/// is the CPU, since it is exported as a copy.
Pair device_of(const Tensor& tensor) {
  const dlpack::Device device = is_remote(tensor) ? dlpack::Device{} : tensor.describe().device;
  return {static_cast<int>(device.device_type), device.device_id};
}

nb::object export_tensor(const Tensor& tensor, nb::handle /*stream*/,
                         std::optional<Pair> max_version, std::optional<Pair> dl_device,
                         std::optional<bool> copy) {
  // Every export waits for the device, so the consumer's stream has nothing to wait for.
  const bool moves = dl_device && *dl_device != device_of(tensor);
  if (moves &&
      (*dl_device != Pair(static_cast<int>(dlpack::DeviceType::kCpu), 0) || copy == false)) {
    throw nb::buffer_error("a tensor can leave its device only as a copy on the CPU");
  }
  if (is_remote(tensor) && copy == false) {
    throw nb::buffer_error("a tensor on another host can only be copied");
  }
  const bool versioned = max_version && max_version->first >= 1;
  if (!versioned && tensor.read_only() && !moves && copy != true && !is_remote(tensor)) {
    throw nb::buffer_error(
        "DLPack before 1.0 cannot say that a tensor is read-only; ask for max_version=(1, 0), or "
        "for a copy");
  }
  return make_capsule(blocking([&] {
                        return moves          ? tensor.to_dlpack(Tensor::Export::kCopyOnHost)
                               : copy == true ? tensor.to_dlpack(Tensor::Export::kCopy)
                                              : tensor.to_dlpack();
                      }),
                      versioned);
}

nb::module_ state_module() { return nb::module_::import_("stoker._device.tensor_state"); }

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor", nb::is_weak_referenceable())
      .def_prop_ro("dtype", [](const Tensor& self) { return data_type_name(self.dtype()); })
      .def_prop_ro(
          "shape",
          [](const Tensor& self) {
            return nb::tuple(nb::cast(std::vector(self.shape().begin(), self.shape().end())));
          })
      .def_prop_ro("nbytes", &Tensor::size_bytes)
      .def_prop_ro("read_only", &Tensor::read_only)
      .def(
          "view",
          [](const Tensor& self, nb::handle shape, nb::handle dtype, std::uint64_t byte_offset) {
            return unwrap(self.view(dtype.is_none() ? self.dtype() : to_data_type(dtype),
                                    to_shape(shape), byte_offset));
          },
          "shape"_a, "dtype"_a = nb::none(), "byte_offset"_a = 0)
      .def(
          "copy_from",
          [](const Tensor& self, nb::handle source) {
            const BorrowedTensor from =
                consume_capsule(nb::module_::import_("stoker._device.dlpack")
                                    .attr("capsule_of")(source, device_of(self).first == 1));
            blocking([&] { return self.copy_from(*from.tensor, from.flags); });
          },
          "source"_a)
      .def("zero", blocking_method(&Tensor::zero))
      .def("state_dict", [](nb::handle self) { return state_module().attr("state_dict")(self); })
      .def(
          "load_state_dict",
          [](nb::handle self, nb::handle state) {
            state_module().attr("load_state_dict")(self, state);
          },
          "state"_a)
      // Without `__array__`, NumPy would silently make an array with the tensor as its one object.
      .def(
          "__array__",
          [](nb::handle self, nb::handle dtype, nb::handle copy) {
            const nb::module_ numpy = nb::module_::import_("numpy");
            const char* const convert = copy.is(nb::bool_(true)) ? "array" : "asarray";
            return numpy.attr(convert)(numpy.attr("from_dlpack")(self), dtype);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", device_of)
      .def("__dlpack__", export_tensor, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__repr__", [](const Tensor& self) {
        return fmt::format("<stoker tensor {}[{}]{}>", data_type_name(self.dtype()),
                           fmt::join(self.shape(), ", "), self.read_only() ? ", read-only" : "");
      });
}

}  // namespace stoker::python
