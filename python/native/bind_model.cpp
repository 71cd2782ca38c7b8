#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/native/dlpack_capsule.h"
#include "python/native/launch_values.h"
#include "python/native/text.h"
#include "services/client/model/loaded_model.h"

namespace stoker::python {
namespace {

Model load(const Device& device, nb::handle path, nb::handle timeout) {
  const Path file = to_path(path);
  const ModelOptions options{timeout.is_none() ? std::nullopt : std::optional(to_timeout(timeout))};
  return blocking([&] { return device.load_model(file, options); });
}

/// Runs the model on inputs that are each a `Tensor` or a DLPack capsule.
nb::list run(const Model& model, const nb::list& inputs) {
  std::vector<BorrowedTensor> borrowed;
  std::vector<dlpack::Tensor> views;
  for (const nb::handle input : inputs) {
    if (!nb::isinstance<Tensor>(input)) {
      views.push_back(*borrowed.emplace_back(consume_capsule(input)).tensor);
    } else if (const auto& tensor = nb::cast<const Tensor&>(input);
               tensor.impl()->device == model.impl()->device) {
      views.push_back(tensor.describe());
    } else {
      raise(agent::wrong_device_error("a model's input"));
    }
  }
  nb::list outputs;
  for (const Tensor& output : blocking([&] { return model.run(views); })) {
    outputs.append(output.dtype().code == dlpack::TypeCode::kOpaqueHandle ? nb::none()
                                                                          : nb::cast(output));
  }
  return outputs;
}

std::vector<std::string> inputs_of(const Model& model) {
  std::vector<std::string> inputs;
  for (const model::Input& input : model.impl()->description.inputs) {
    inputs.push_back(fmt::format("{}: {}", input.name, input.describe()));
  }
  return inputs;
}

std::vector<std::string> input_names_of(const Model& model) {
  std::vector<std::string> names;
  for (const model::Input& input : model.impl()->description.inputs) {
    names.push_back(input.name);
  }
  return names;
}

auto member(std::string model::Description::* text) {
  return [text](const Model& model) { return bytes_from(model.impl()->description.*text); };
}

}  // namespace

void bind_model(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("model");
  nb::class_<Model>(module, "Model")
      .def_prop_ro("name", [](const Model& self) { return self.impl()->name; })
      .def_prop_ro("inputs", inputs_of)
      .def_prop_ro("input_names", input_names_of)
      .def_prop_ro("provider", [](const Model& self) { return std::string(self.provider()); })
      .def_prop_ro("passed_over", &Model::passed_over)
      .def_prop_ro("input_tree", member(&model::Description::input_tree))
      .def_prop_ro("output_tree", member(&model::Description::output_tree))
      .def_prop_ro("arguments", member(&model::Description::arguments))
      .def("run", run);
  module.def("load", load, nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace stoker::python
