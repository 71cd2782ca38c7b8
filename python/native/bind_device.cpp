#include <fmt/format.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "python/native/dlpack_capsule.h"
#include "python/native/launch_values.h"
#include "python/native/text.h"
#include "services/contracts/device/cuda_memory_port.h"

namespace stoker::python {
namespace {

using namespace nb::literals;

std::vector<std::string> parameters_of(const Kernel& kernel) {
  std::vector<std::string> types;
  for (const Parameter& parameter : kernel.parameters()) {
    types.push_back(to_string(parameter));
  }
  return types;
}

void bind_work(nb::module_& module) {
  nb::class_<Event>(module, "Event")
      .def("query", blocking_method(&Event::query))
      .def("synchronize", blocking_method(&Event::synchronize))
      .def(
          "elapsed_since",
          [](const Event& self, const Event& start) {
            return to_seconds(blocking([&] { return self.elapsed_since(start); }));
          },
          "start"_a);
  nb::class_<Stream>(module, "Stream")
      .def("record", blocking_method(&Stream::record))
      .def("query", blocking_method(&Stream::query))
      .def("synchronize", blocking_method(&Stream::synchronize))
      .def(
          "wait",
          [](const Stream& self, const Event& event) {
            blocking([&] { return self.wait(event); });
          },
          "event"_a);
  nb::class_<Kernel>(module, "Kernel")
      .def_prop_ro("name", &Kernel::name)
      .def_prop_ro("parameters", parameters_of)
      .def_prop_ro("parameter_names",
                   [](const Kernel& self) {
                     const auto names = self.parameter_names();
                     return std::vector(names.begin(), names.end());
                   })
      .def_prop_ro("log", [](const Kernel& self) { return text_from(self.log()); })
      .def_prop_ro("_device", &Kernel::device)
      .def("__call__",
           [](const Kernel& self, const nb::args& values, const nb::kwargs& keywords) {
             const std::vector<Argument> arguments = to_arguments(values);
             const LaunchOptions options = to_launch_options(keywords);
             blocking([&] { return self.launch(arguments, options); });
           })
      .def("__repr__", [](const Kernel& self) {
        return fmt::format("<stoker kernel {}({})>", self.name(),
                           fmt::join(parameters_of(self), ", "));
      });
}

/// A graph is not thread-safe, and Python's threads must not be able to corrupt one.
struct SharedGraph {
  Graph graph;
  std::shared_ptr<std::mutex> mutex = std::make_shared<std::mutex>();

  template <class Use>
  auto with(const Use& use) {
    return blocking([&] {
      const std::scoped_lock lock(*mutex);
      return use(graph);
    });
  }
};

void bind_graph(nb::module_& module) {
  const nb::class_<Temporary> temporary(module, "Temporary");
  nb::class_<SharedGraph>(module, "Graph")
      .def(
          "temporary",
          [](SharedGraph& self, nb::handle shape, nb::handle dtype) {
            return self.with([type = to_data_type(dtype), extents = to_shape(shape)](Graph& graph) {
              return graph.temporary(type, extents);
            });
          },
          "shape"_a, "dtype"_a = "float32")
      .def("add",
           [](SharedGraph& self, const Kernel& kernel, const nb::args& values,
              const nb::kwargs& keywords) {
             return self.with([&, arguments = to_arguments(values),
                               options = to_launch_options(keywords)](Graph& graph) {
               return graph.add(kernel, arguments, options);
             });
           })
      .def("instantiate",
           [](SharedGraph& self) {
             return self.with([](Graph& graph) { return graph.instantiate(); });
           })
      .def(
          "set_argument",
          [](SharedGraph& self, std::size_t node, std::size_t index, nb::handle value) {
            self.with([&, argument = to_argument(value, index)](Graph& graph) {
              return graph.set_argument(node, index, argument);
            });
          },
          "node"_a, "index"_a, "value"_a.none())
      .def(
          "launch",
          [](SharedGraph& self, const std::optional<Stream>& stream) {
            self.with([&](Graph& graph) { return graph.launch(stream); });
          },
          "stream"_a = nb::none());
}

nb::dict memory_stats(const Device& device) {
  const MemoryStats stats = blocking([&] { return device.memory_stats(); });
  nb::list history;
  for (const MemoryStats::Record& record : stats.history) {
    nb::dict entry;
    entry["action"] = record.action;
    entry["bytes"] = record.bytes;
    entry["buffer"] = record.buffer;
    entry["label"] = record.label;
    entry["seconds"] = record.time.count();
    history.append(entry);
  }
  nb::dict result;
  result["allocated_bytes"] = stats.allocated_bytes;
  result["peak_allocated_bytes"] = stats.peak_allocated_bytes;
  result["reserved_bytes"] = stats.reserved_bytes;
  result["quota_bytes"] = stats.quota_bytes;
  result["buffers"] = stats.buffers;
  result["allocations"] = stats.allocations;
  result["cache_hits"] = stats.cache_hits;
  result["history"] = history;
  return result;
}

Device open(const std::vector<std::string>& names, bool only, bool debug,
            std::optional<std::uint64_t> memory_quota) {
  const DeviceOptions options{debug, memory_quota, default_stack()};
  return blocking([&] {
    return only ? Device::open(names.at(0), options) : Device::open_first(names, options);
  });
}

void bind_memory_methods(nb::class_<Device>& device) {
  device
      .def("empty",
           [](const Device& self, nb::handle shape, nb::handle dtype, const std::string& label) {
             return blocking([&, type = to_data_type(dtype), extents = to_shape(shape)] {
               return self.empty(type, extents, label);
             });
           })
      .def("tensor",
           [](const Device& self, nb::handle capsule, const std::string& label) {
             const BorrowedTensor from = consume_capsule(capsule);
             return blocking([&] { return self.tensor(*from.tensor, from.flags, label); });
           })
      .def("find", [](const Device& self,
                      nb::handle capsule) { return self.find(*consume_capsule(capsule).tensor); })
      .def("publish",
           [](const Device& self, const std::string& name, nb::handle capsule) {
             const BorrowedTensor from = consume_capsule(capsule);
             blocking([&] { return self.publish(name, *from.tensor, from.flags); });
           })
      .def("attach",
           [](const Device& self, const std::vector<std::string>& names) {
             return blocking([&] { return self.attach_all(names); });
           })
      .def("unpublish",
           [](const Device& self, const std::string& name) {
             blocking([&] { return self.unpublish(name); });
           })
      .def("memory_stats", memory_stats)
      .def("empty_cache", blocking_method(&Device::empty_cache));
}

}  // namespace

void bind_device(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("device");
  bind_tensor(module);
  bind_work(module);
  bind_graph(module);
  nb::class_<Device> device(module, "Device");
  bind_memory_methods(device);
  device.def_prop_ro("name", [](const Device& self) { return self.info().name; })
      .def_prop_ro("model", [](const Device& self) { return self.info().model; })
      .def_prop_ro("uuid", [](const Device& self) { return self.info().uuid; })
      .def_prop_ro("target", [](const Device& self) { return self.info().target; })
      .def_prop_ro("takes_host_memory",
                   [](const Device& self) {
                     return self.info().remote || !self.info().name.starts_with("cuda:");
                   })
      .def_prop_ro("compute_units", [](const Device& self) { return self.info().compute_units; })
      .def_prop_ro("passed_over", &Device::passed_over)
      .def("kernel",
           [](const Device& self, const nb::bytes& text, const std::string& name,
              const std::vector<std::string>& options,
              const std::map<std::string, std::string>& headers, const nb::bytes& path) {
             const KernelSource source{std::string(view_of(text)), name, options, headers,
                                       path.c_str()};
             return blocking([&] { return self.kernel(source); });
           })
      .def("load",
           [](const Device& self, const nb::bytes& binary, const std::string& name,
              const std::string& signature) {
             return blocking([&] { return self.load(view_of(binary), name, signature); });
           })
      .def("default_stream", &Device::default_stream)
      .def("stream", blocking_method(&Device::stream))
      .def("graph", [](const Device& self) { return SharedGraph{self.graph()}; })
      .def("query", blocking_method(&Device::query))
      .def("synchronize", blocking_method(&Device::synchronize))
      .def("hold", blocking_method(&Device::hold))
      .def("release", blocking_method(&Device::release))
      .def("close", &Device::close, nb::call_guard<nb::gil_scoped_release>());
  module.def("await_producer", [](nb::handle capsule) {
    blocking([where = device_in_capsule(capsule)] { return agent::await_gpu_work(where); });
  });
  module.def("let_caller_order_streams", agent::let_caller_order_streams, "on"_a);
  module.def(
      "is_under_mps", [](const std::string& uuid) { return agent::is_under_mps(uuid); }, "uuid"_a);
  module.def("open", open, "names"_a, "only"_a, "debug"_a, "memory_quota"_a.none());
}

}  // namespace stoker::python
