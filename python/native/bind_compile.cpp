#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/native/text.h"
#include "services/client/compile/builder.h"
#include "services/client/compile/triton_plan.h"

namespace stoker::python {
namespace {

using namespace nb::literals;
using compile::Builder;

std::string string_of(const nb::bytes& bytes) { return std::string(view_of(bytes)); }

Result<Artifact> fetch(Builder& builder, const compile::TritonPaths& paths,
                       const compile::TritonKernel& kernel) {
  const auto plan = plan_triton(builder.requester(), paths, kernel);
  if (plan) {
    return builder.fetch(*plan, BuildPriority::kNormal, {});
  }
  Artifact artifact;
  artifact.origin = BuildOrigin::kUnkeyed;
  artifact.reason = plan.error().message;
  return artifact;
}

Artifact lower_triton(Builder& builder, std::string name, const nb::bytes& ir,
                      std::vector<std::string> flags, const std::vector<nb::bytes>& libraries,
                      const nb::bytes& python, const nb::bytes& worker, const nb::bytes& package,
                      const nb::bytes& ptxas) {
  const compile::TritonPaths paths{string_of(python), string_of(worker), string_of(package),
                                   string_of(ptxas)};
  compile::TritonKernel kernel{std::move(name), string_of(ir), std::move(flags), {}};
  for (const nb::bytes& library : libraries) {
    kernel.libraries.push_back(string_of(library));
  }
  return blocking([&] { return fetch(builder, paths, kernel); });
}

}  // namespace

void bind_compile(nb::module_& parent) {
  const nb::module_ module = parent.def_submodule("compile");

  nb::enum_<BuildOrigin>(module, "Origin")
      .value("HIT", BuildOrigin::kCache)
      .value("BUILT", BuildOrigin::kPool)
      .value("LOCAL", BuildOrigin::kLocal)
      .value("PASSED", BuildOrigin::kUnkeyed);

  nb::class_<Artifact>(module, "Artifact")
      .def_ro("origin", &Artifact::origin, nb::rv_policy::copy)
      .def_ro("queue_depth", &Artifact::queue_depth)
      .def_prop_ro("value", [](const Artifact& a) { return bytes_from(a.bytes); })
      .def_prop_ro("reason", [](const Artifact& a) { return text_from(a.reason); })
      .def_prop_ro("log", [](const Artifact& a) { return text_from(a.log); })
      .def_prop_ro("compile_seconds", [](const Artifact& a) { return a.compile_time.count(); })
      .def_prop_ro("queue_wait_seconds", [](const Artifact& a) { return a.queue_wait.count(); });

  nb::class_<Builder>(module, "Builder")
      .def("__init__", [](Builder* self) { new (self) Builder(default_stack()); })
      .def("lower_triton", &lower_triton, "name"_a, "ir"_a, "flags"_a, "libraries"_a, nb::kw_only(),
           "python"_a, "worker"_a, "package"_a, "ptxas"_a);
}

}  // namespace stoker::python
