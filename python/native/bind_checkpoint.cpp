#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/native/callback.h"
#include "python/native/text.h"
#include "services/client/checkpoint/restore.h"
#include "services/client/checkpoint/save.h"
#include "services/client/checkpoint/storage_schedule.h"
#include "services/client/checkpoint/writer.h"
#include "services/contracts/checkpoint/exit_status.h"
#include "services/contracts/checkpoint/file_names.h"

namespace stoker::python {
namespace {

using namespace checkpoint;
using namespace nb::literals;

using KeyPath = decltype(Item::path);
using OptionalShape = std::optional<Shape>;

struct PythonPlan {
  std::shared_ptr<const Plan> plan;
};

struct PythonSlot {
  std::shared_ptr<const Slot> slot;
};

/// Converts warnings leniently, because one may name a path that is not UTF-8.
nb::list texts_from(const std::vector<std::string>& texts) {
  nb::list converted;
  for (const std::string& text : texts) {
    converted.append(text_from(text));
  }
  return converted;
}

void init_item(Item* self, std::string key, std::string_view kind, std::string_view dtype,
               Shape shape, const OptionalShape& offsets, const OptionalShape& sizes,
               std::string device, bool per_rank, std::optional<uint32_t> alias_of, KeyPath path,
               std::optional<uint32_t> holder, std::optional<uint32_t> optimizer,
               std::string loads_as) {
  Item item{.key = std::move(key),
            .kind = unwrap(parse_kind(kind)),
            .per_rank = per_rank,
            .holder = holder,
            .alias_of = alias_of,
            .path = std::move(path),
            .optimizer = optimizer,
            .loads_as = std::move(loads_as)};
  if (item.is_tensor()) {
    item.dtype = find_dtype(dtype);
    if (item.dtype == nullptr) {
      raise(fail(Code::kInvalidArgument, "'{}' is {}, which a checkpoint cannot hold", item.key,
                 dtype));
    }
    item.piece = {offsets.value_or(Shape(shape.size(), 0)), sizes.value_or(shape)};
    item.shape = std::move(shape);
    item.device = std::move(device);
  }
  new (self) Item(std::move(item));
}

template <Container Kind>
PythonPlan file_plan(const std::vector<std::pair<std::string, int64_t>>& records) {
  std::vector<Item> items;
  items.reserve(records.size());
  for (const auto& [name, size] : records) {
    items.push_back(
        {.key = name, .dtype = find_dtype("uint8"), .shape = {size}, .piece = Box::whole({size})});
  }
  return {unwrap(Plan::make(std::move(items), Kind))};
}

void copy_tensors(const Save& save, nb::handle addresses, unsigned threads,
                  const std::vector<std::tuple<size_t, Shape, Shape, uint32_t>>& strided) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(addresses.ptr(), &buffer, PyBUF_SIMPLE) != 0) {
    throw nb::python_error();
  }
  std::vector<const std::byte*> sources(static_cast<size_t>(buffer.len) / sizeof(uint64_t));
  std::copy_n(static_cast<const std::byte*>(buffer.buf), sources.size() * sizeof(uint64_t),
              std::as_writable_bytes(std::span(sources)).begin());
  PyBuffer_Release(&buffer);
  std::map<size_t, StridedSource> layouts;
  for (const auto& [position, sizes, strides, element_size] : strided) {
    layouts[position] = {sizes, strides, element_size};
  }
  blocking([&] { return save.copy(sources, threads, layouts); });
}

void write_through(Save& save, const nb::callable& more) {
  Callbacks callbacks;
  callbacks.run([&] {
    return save.write_through([&](size_t tensor, uint64_t offset) {
      return callbacks.call([&] {
        const auto [address, size] = nb::cast<std::pair<uintptr_t, size_t>>(more(tensor, offset));
        return ByteView(reinterpret_cast<const std::byte*>(address), size);
      });
    });
  });
}

void bind_plan(nb::module_& module) {
  nb::class_<Item>(module, "Item")
      .def("__init__", init_item, "key"_a, "kind"_a = "tensor", "dtype"_a = "",
           "shape"_a = nb::tuple(), "offsets"_a = nb::none(), "sizes"_a = nb::none(),
           "device"_a = "cpu", "per_rank"_a = false, "alias_of"_a = nb::none(),
           "path"_a = nb::tuple(), "holder"_a = nb::none(), "optimizer"_a = nb::none(),
           "loads_as"_a = "");
  nb::class_<PythonPlan>(module, "Plan")
      .def(
          "__init__",
          [](PythonPlan* self, std::vector<Item> items) {
            new (self) PythonPlan{unwrap(Plan::make(std::move(items)))};
          },
          "items"_a)
      .def_static("archive", file_plan<Container::kArchive>, "records"_a)
      .def_static("plain", file_plan<Container::kPlain>, "records"_a)
      .def_prop_ro("offsets", [](const PythonPlan& self) {
        std::vector<uint64_t> offsets;
        offsets.reserve(self.plan->tensors().size());
        for (const Plan::Tensor& tensor : self.plan->tensors()) {
          offsets.push_back(tensor.offset);
        }
        return offsets;
      });
}

void bind_save(nb::module_& module) {
  nb::class_<PythonSlot>(module, "Slot")
      .def_prop_ro("id", [](const PythonSlot& self) { return self.slot->id; })
      .def_prop_ro("address",
                   [](const PythonSlot& self) {
                     return reinterpret_cast<uintptr_t>(self.slot->memory.data());
                   })
      .def_prop_ro("size", [](const PythonSlot& self) { return self.slot->memory.size().count; })
      .def("view", [](const PythonSlot& self) {
        const std::span<std::byte> bytes = self.slot->memory.bytes();
        return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(bytes.data()),
                                                 static_cast<Py_ssize_t>(bytes.size()),
                                                 PyBUF_WRITE));
      });
  nb::class_<Save>(module, "Save")
      .def_prop_ro("step", &Save::step)
      .def_prop_ro("slot",
                   [](const Save& self) {
                     const std::shared_ptr<const Slot> slot = self.slot();
                     return slot ? std::optional(PythonSlot{slot}) : std::nullopt;
                   })
      .def_prop_ro("state", [](const Save& self) { return to_string(self.state()); })
      .def_prop_ro("file_crc", &Save::file_crc)
      .def("copy", copy_tensors, "addresses"_a, "threads"_a = 0, "strided"_a = nb::tuple())
      .def("seal", [](Save& self) { blocking([&] { return self.seal(); }); })
      .def("write_through", write_through, "more"_a)
      .def("abort", &Save::abort, "reason"_a)
      .def("done", [](Save& self) { return blocking([&] { return self.done(); }); })
      .def(
          "wait",
          [](Save& self, std::optional<double> timeout) {
            blocking([&] {
              return self.wait(timeout ? Deadline::after(from_seconds(std::max(0.0, *timeout)))
                                       : Deadline::never());
            });
          },
          "timeout"_a = nb::none());
}

std::shared_ptr<Writer> new_writer(nb::handle directory, std::string attempt, uint32_t rank,
                                   uint32_t world_size, uint64_t keep, uint64_t keep_every,
                                   std::string_view when_behind, uint32_t slots,
                                   double commit_timeout, const std::optional<std::string>& metric,
                                   bool prefers_high, uint64_t keep_best) {
  if (when_behind != "wait" && when_behind != "skip") {
    raise(fail(Code::kInvalidArgument, "when_behind is 'wait' or 'skip', not '{}'", when_behind));
  }
  const Stack stack = default_stack();
  const WriterOptions options{
      directory.is_none() ? std::nullopt : std::optional(to_path(directory)),
      std::move(attempt),
      rank,
      world_size,
      keep,
      keep_every,
      when_behind == "skip",
      slots,
      from_seconds(std::max(0.0, commit_timeout)),
      metric ? std::optional(Ranking{*metric, prefers_high}) : std::nullopt,
      keep_best};
  // It may wait for an object store's credentials.
  return blocking([&] { return Writer::create(stack, options); });
}

std::shared_ptr<Save> begin_save(Writer& writer, int64_t step, const PythonPlan& plan,
                                 const std::vector<nb::bytes>& values, const nb::bytes& structure,
                                 bool durable, nb::handle path, bool awaited, Metrics metrics) {
  std::vector<std::string_view> views(values.size());
  std::ranges::transform(values, views.begin(), view_of);
  SaveRequest request{step, plan.plan, views, view_of(structure), durable};
  request.is_awaited = awaited;
  request.metrics = std::move(metrics);
  if (!path.is_none()) {
    request.target = plan.plan->is_lone_file() ? Target(FileTarget{to_path(path)})
                                               : Target(FolderTarget{to_path(path)});
  }
  return blocking([&] { return writer.begin(request); });
}

nb::tuple restore(Writer& writer, std::optional<int64_t> step, bool rewind,
                  const nb::callable& gather, const nb::callable& fill, bool best,
                  std::optional<bool> prefers_high) {
  Callbacks callbacks;
  const RestoreHooks hooks{
      .gather =
          [&](const std::string& own) {
            return callbacks.call([&] {
              std::vector<std::string> all;
              for (const nb::handle text : gather(bytes_from(own))) {
                all.emplace_back(view_of(nb::cast<nb::bytes>(text)));
              }
              return all;
            });
          },
      .fill = [&](const Step& found) { return callbacks.call([&] { fill(Step(found)); }); }};
  const RestoreOutcome outcome = callbacks.run(
      [&] { return restore_step(writer, {step, rewind, best, prefers_high}, hooks); });
  return nb::make_tuple(outcome.step, texts_from(outcome.warnings));
}

void bind_writer(nb::module_& module) {
  nb::class_<StorageSchedule>(module, "StorageSchedule")
      .def(nb::init<uint64_t, uint64_t>(), "every"_a, "keep_every"_a)
      .def_prop_ro("slots", &StorageSchedule::slots)
      .def("resume_from", &StorageSchedule::resume_from, "step"_a.none())
      .def("advance_to", &StorageSchedule::advance_to, "step"_a);
  nb::class_<Writer>(module, "Writer")
      .def(nb::new_(&new_writer), "directory"_a.none(), nb::kw_only(), "attempt"_a = "",
           "rank"_a = 0, "world_size"_a = 1, "keep"_a = 0, "keep_every"_a = 0,
           "when_behind"_a = "wait", "slots"_a = 2, "commit_timeout"_a = 600.0,
           "metric"_a = nb::none(), "prefers_high"_a = false, "keep_best"_a = 0)
      .def("allow_overwrite", &Writer::allow_overwrite)
      .def("restore", restore, "step"_a.none(), "rewind"_a, "gather"_a, "fill"_a, "best"_a = false,
           "prefers_high"_a = nb::none())
      .def(
          "reserve",
          [](Writer& self, const PythonPlan& plan, uint64_t value_bytes) {
            self.reserve(*plan.plan, {value_bytes});
          },
          "plan"_a, "value_bytes"_a = 0)
      .def_prop_ro("is_reserving", &Writer::is_reserving)
      .def("prefer_memory_node", &Writer::prefer_memory_node, "node"_a)
      .def("begin", begin_save, "step"_a, "plan"_a, "values"_a = nb::tuple(),
           "structure"_a = nb::bytes(""), nb::kw_only(), "durable"_a = true, "path"_a = nb::none(),
           "awaited"_a = false, "metrics"_a = Metrics())
      .def(
          "abandon",
          [](Writer& self, int64_t step, const std::string& reason) {
            blocking([&] {
              self.abandon(step, reason);
              return Status();
            });
          },
          "step"_a, "reason"_a)
      .def("check", [](Writer& self) { unwrap(self.check()); })
      .def("take_warnings", [](Writer& self) { return texts_from(self.take_warnings()); })
      .def("slots",
           [](const Writer& self) {
             std::vector<PythonSlot> slots;
             for (std::shared_ptr<const Slot>& slot : self.slots()) {
               slots.push_back({std::move(slot)});
             }
             return slots;
           })
      .def(
          "close",
          [](Writer& self, bool keep_snapshot) {
            blocking(
                [&] { return self.close(keep_snapshot ? Ending::kAbrupt : Ending::kFinished); });
          },
          "keep_snapshot"_a = false);
}

}  // namespace

void bind_checkpoint(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("checkpoint");
  module.def("new_attempt", new_attempt);
  module.def(
      "check_metrics", [](Metrics metrics) { unwrap(encode_quality({std::move(metrics)})); },
      "metrics"_a);
  module.def("fail_at_exit", fail_at_exit);
  bind_plan(module);
  bind_save(module);
  bind_writer(module);
  bind_restore(module);
}

}  // namespace stoker::python
