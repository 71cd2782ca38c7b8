#include "services/client/checkpoint/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/random.h"

namespace stoker::checkpoint {
namespace {

constexpr Bytes kBatchSize = mebibytes(64);
constexpr std::string_view kReservedName = "__metadata__";

uint64_t whole_size(const Item& item) { return element_count(item.shape) * item.dtype->size; }

/// The length of the header, and the header, padded so that the data is aligned.
Result<std::string> encode_header(std::span<const Item* const> tensors, std::string_view prefix) {
  nlohmann::json header = {{kReservedName, {{"format", "pt"}}}};
  uint64_t offset = 0;
  for (const Item* item : tensors) {
    const std::string name = item->key.substr(prefix.size());
    const bool is_packed = item->dtype->safetensors_name == "F4";  // Two values to an element.
    if (item->dtype->safetensors_name.empty() || (is_packed && item->shape.empty()) ||
        name == kReservedName) {
      return fail(
          Code::kUnsupported,
          "safetensors cannot hold '{}', a {} tensor of {}; choose other keys with --prefix",
          item->key, item->dtype->name, to_string(item->shape));
    }
    Shape shape = item->shape;
    if (is_packed) {
      shape.back() *= 2;
    }
    header[name] = {{"dtype", item->dtype->safetensors_name},
                    {"shape", shape},
                    {"data_offsets", {offset, offset + whole_size(*item)}}};
    offset += whole_size(*item);
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  text.append(-text.size() % sizeof(uint64_t), ' ');
  const uint64_t length = text.size();
  return std::string(text_of(std::as_bytes(std::span(&length, 1)))) + text;
}

Result<Bytes> write_file(Snapshot& snapshot, File& file, std::span<const Item* const> tensors,
                         const ExportOptions& options, const Progress& progress) {
  STOKER_ASSIGN(const std::string header, encode_header(tensors, options.prefix));
  STOKER_TRY(file.write_at(0, bytes_of(header)));
  Bytes written{header.size()};
  std::vector<std::byte> batch;
  while (!tensors.empty()) {
    size_t count = 1;
    uint64_t size = whole_size(*tensors[0]);
    while (count < tensors.size() && size + whole_size(*tensors[count]) <= kBatchSize.count) {
      size += whole_size(*tensors[count++]);
    }
    batch.resize(size);
    std::vector<ReadRequest> requests;
    std::byte* to = batch.data();
    for (const Item* item : tensors.first(count)) {
      requests.push_back({item->key, std::exchange(to, to + whole_size(*item))});
    }
    STOKER_TRY(snapshot.read(requests, options.rank));
    STOKER_TRY(file.write_at(written.count, batch));
    written += {size};
    progress({size});
    tensors = tensors.subspan(count);
  }
  STOKER_TRY(file.sync());
  return written;
}

}  // namespace

Result<Exported> export_safetensors(Snapshot& snapshot, FileSystem& files, const Path& path,
                                    const ExportOptions& options, const Progress& progress) {
  const Contents& contents = snapshot.contents();
  if (options.rank >= contents.parts().size()) {
    return fail(Code::kInvalidArgument, "the checkpoint has {} ranks, so no rank {}",
                contents.parts().size(), options.rank);
  }
  Exported exported;
  std::vector<const Item*> tensors;
  for (const std::vector<Contents::Piece>& all : contents.keys()) {
    const std::string& key = contents.item(all[0]).key;
    const std::span<const Contents::Piece> pieces = contents.find(key, options.rank);
    if (!key.starts_with(options.prefix) || pieces.empty()) {
      continue;
    }
    if (const Item& item = contents.item(pieces[0]); item.is_tensor()) {
      tensors.push_back(&item);
    } else {
      ++exported.values_left_out;
    }
  }
  if (tensors.empty()) {
    return fail(Code::kNotFound, "the checkpoint has no tensor whose key starts with '{}'",
                options.prefix);
  }
  exported.tensors = tensors.size();
  // The format allows no padding, so this order is what keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const Item* item) { return item->dtype->size; });

  const Path draft = path.parent_path() / fmt::format(".{}.tmp", random_hex(8));
  const auto write = [&]() -> Status {
    STOKER_ASSIGN(const auto file, files.open(draft, OpenMode::kCreateNew, Caching::kBuffered));
    STOKER_ASSIGN(exported.size, write_file(snapshot, *file, tensors, options, progress));
    STOKER_TRY(files.rename(draft, path));
    return files.sync_directory(path.parent_path());
  };
  if (const Status written = write(); !written) {
    (void)files.remove(draft);
    return within(fmt::format("cannot export to {}", path), written.error());
  }
  return exported;
}

}  // namespace stoker::checkpoint
