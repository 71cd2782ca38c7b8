#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/native/text.h"
#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/copy.h"
#include "services/client/checkpoint/huge_pages.h"
#include "services/client/checkpoint/snapshot.h"
#include "services/client/checkpoint/word_sums.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/object_store/storage.h"

namespace stoker::python {
namespace {

using namespace checkpoint;
using namespace nb::literals;
using OptionalShape = std::optional<Shape>;
using PythonRead = std::tuple<std::string, uintptr_t, OptionalShape, OptionalShape, OptionalShape>;

struct Entry {
  Item item;
  std::optional<std::string> alias_of;
  std::optional<uint32_t> checksum;
};

/// Wraps `function(stack, path)` as a Python function of the path alone, which uses the default
/// stack and releases the GIL.
template <class Function>
auto with_stack(Function function) {
  return [function](nb::handle path) {
    const Stack stack = default_stack();
    const Path converted = to_path(path);
    return blocking([&] { return function(stack, converted); });
  };
}

uint32_t checksum_buffer(nb::handle data, uint32_t previous) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(data.ptr(), &buffer, PyBUF_SIMPLE) != 0) {
    throw nb::python_error();
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&buffer, PyBuffer_Release);
  const nb::gil_scoped_release released;
  return crc32(ByteView(static_cast<const std::byte*>(buffer.buf), static_cast<size_t>(buffer.len)),
               previous);
}

void bind_steps(nb::module_& module) {
  nb::class_<Step>(module, "Step")
      .def_prop_ro("step", [](const Step& self) { return self.save.step; })
      .def_prop_ro(
          "path",
          [](const Step& self) { return nb::steal(PyUnicode_DecodeFSDefault(self.path.c_str())); })
      .def_prop_ro("status", [](const Step& self) { return to_string(self.status); })
      .def_prop_ro(
          "problem",
          [](const Step& self) { return text_from(self.problem.value_or(Error()).message); })
      .def_prop_ro("shown_status", status_name)
      .def_prop_ro("metrics", [](const Step& self) { return self.save.quality.metrics; })
      .def_ro("in_memory", &Step::in_memory)
      .def_prop_ro("attempt", [](const Step& self) { return self.save.attempt; })
      .def_prop_ro("sequence", [](const Step& self) { return self.save.sequence; })
      .def_prop_ro("saved_at", [](const Step& self) { return self.save.saved_at; })
      .def_prop_ro("world_size", [](const Step& self) { return self.save.world_size; });
  module.def(
      "checksum_memory",
      [](const std::vector<uintptr_t>& addresses, const std::vector<size_t>& sizes) {
        std::vector<CopyTask> tasks(addresses.size());
        for (size_t i = 0; i < tasks.size(); ++i) {
          // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives an address as a number.
          tasks[i] = {.from = reinterpret_cast<const std::byte*>(addresses[i]),
                      .size = sizes.at(i)};
        }
        return checksum_all(tasks);
      },
      "addresses"_a, "sizes"_a, nb::call_guard<nb::gil_scoped_release>());
  module.def("crc32", checksum_buffer, "data"_a, "previous"_a = 0);
  module.def(
      "prefer_huge_pages",
      [](const std::vector<std::tuple<uintptr_t, size_t>>& blocks) {
        std::vector<std::span<std::byte>> spans;
        spans.reserve(blocks.size());
        for (const auto& [address, size] : blocks) {
          spans.emplace_back(reinterpret_cast<std::byte*>(address), size);
        }
        prefer_huge_pages(std::move(spans));
      },
      "blocks"_a, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "sum_words",
      [](const std::vector<std::tuple<uintptr_t, size_t>>& runs, size_t row_words) {
        std::vector<std::span<const std::byte>> spans;
        spans.reserve(runs.size());
        for (const auto& [address, size] : runs) {
          spans.emplace_back(reinterpret_cast<const std::byte*>(address), size);
        }
        std::vector<std::vector<uint64_t>> sums;
        {
          const nb::gil_scoped_release released;
          sums = sum_words(spans, row_words);
        }
        nb::list results;
        for (const std::vector<uint64_t>& words : sums) {
          results.append(nb::bytes(words.data(), words.size() * sizeof(uint64_t)));
        }
        return results;
      },
      "runs"_a, "row_words"_a);
  module.def("await_queued_writes", with_stack([](const Stack& stack, const Path& path) {
               return await_queued_writes(stack, path);
             }),
             "path"_a);
  module.def("list_steps",
             with_stack([](const Stack& stack, const Path& directory) -> Result<std::vector<Step>> {
               STOKER_ASSIGN(Listing listing, list_steps(stack, s3::process_storage(), directory));
               return std::move(listing.steps);
             }),
             "directory"_a);
  module.def("find_step", with_stack([](const Stack& stack, const Path& path) {
               return find_step(stack, s3::process_storage(), path);
             }),
             "path"_a);
}

std::vector<Entry> entries(Snapshot& snapshot, uint32_t rank) {
  blocking([&] { return snapshot.open_first_pieces(rank); });
  const Contents& contents = snapshot.contents();
  std::vector<std::span<const Contents::Piece>> keys;
  for (const std::vector<Contents::Piece>& all : contents.keys()) {
    if (const auto pieces = contents.find(contents.item(all[0]).key, rank); !pieces.empty()) {
      keys.push_back(pieces);
    }
  }
  // The order must not depend on which parts were opened first.
  std::ranges::sort(keys, {},
                    [](auto pieces) { return std::pair(pieces[0].rank, pieces[0].index); });
  std::vector<Entry> found;
  for (const std::span<const Contents::Piece> pieces : keys) {
    Entry& entry = found.emplace_back(contents.item(pieces[0]));
    if (entry.item.alias_of) {
      entry.alias_of = contents.item({pieces[0].rank, *entry.item.alias_of}).key;
    }
    if (entry.item.piece.sizes == entry.item.shape) {
      entry.checksum = contents.record(pieces[0]).payload.crc;
    }
  }
  return found;
}

void read_regions(Snapshot& snapshot, std::vector<PythonRead> reads, uint32_t rank) {
  std::vector<ReadRequest> requests;
  requests.reserve(reads.size());
  for (auto& [key, address, offsets, sizes, strides] : reads) {
    if (offsets && !sizes) {
      raise(fail(Code::kInvalidArgument, "the region of '{}' has offsets and no sizes", key));
    }
    requests.push_back(
        {std::move(key), reinterpret_cast<std::byte*>(address), {}, std::move(strides)});
    if (sizes) {
      requests.back().region = {offsets.value_or(Shape(sizes->size(), 0)), *sizes};
    }
  }
  blocking([&] { return snapshot.read(requests, rank); });
}

void bind_snapshot(nb::module_& module) {
  nb::class_<Entry>(module, "Entry")
      .def_prop_ro("key", [](const Entry& self) { return self.item.key; })
      .def_prop_ro("kind", [](const Entry& self) { return to_string(self.item.kind); })
      .def_prop_ro(
          "dtype",
          [](const Entry& self) { return self.item.is_tensor() ? self.item.dtype->name : ""; })
      .def_prop_ro("shape", [](const Entry& self) { return self.item.shape; })
      .def_prop_ro("device", [](const Entry& self) { return self.item.device; })
      .def_prop_ro("loads_as", [](const Entry& self) { return self.item.loads_as; })
      .def_prop_ro("per_rank", [](const Entry& self) { return self.item.per_rank; })
      .def_prop_ro("path", [](const Entry& self) { return self.item.path; })
      .def_ro("alias_of", &Entry::alias_of)
      .def_ro("checksum", &Entry::checksum);
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::new_([](const Step& step, bool memory) {
             const std::optional<Stack> stack =
                 memory ? std::optional(default_stack()) : std::nullopt;
             return std::shared_ptr<Snapshot>(blocking([&] {
               return Snapshot::open(s3::process_storage(), step, stack,
                                     Snapshot::Indexes::kAsNeeded);
             }));
           }),
           "step"_a, "memory"_a = true)
      .def_prop_ro("world_size",
                   [](const Snapshot& self) { return self.contents().parts().size(); })
      .def_prop_ro(
          "source",
          [](const Snapshot& self) {
            return std::array{"memory", "peer", "storage"}.at(static_cast<size_t>(self.source()));
          })
      .def(
          "structure",
          [](Snapshot& self, uint32_t rank) {
            return bytes_from(blocking([&] { return self.structure(rank); }));
          },
          "rank"_a)
      .def("open_all_parts",
           [](Snapshot& self) { blocking([&] { return self.open_all_parts(); }); })
      .def("entries", entries, "rank"_a)
      .def(
          "values",
          [](Snapshot& self, const std::vector<std::string>& keys, uint32_t rank) {
            nb::list values;
            for (const std::string& value : blocking([&] { return self.values(keys, rank); })) {
              values.append(bytes_from(value));
            }
            return values;
          },
          "keys"_a, "rank"_a)
      .def("read", read_regions, "requests"_a, "rank"_a)
      .def("verify",
           [](Snapshot& self) {
             blocking([&] {
               const std::vector<Error> problems = self.verify([](Bytes /*read*/) {});
               return problems.empty() ? Status() : problems.front();
             });
           })
      .def("close", &Snapshot::close, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void bind_restore(nb::module_& module) {
  bind_steps(module);
  bind_snapshot(module);
}

}  // namespace stoker::python
