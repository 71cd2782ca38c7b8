#include "services/client/checkpoint/safetensors.h"

#include <algorithm>

#include "common/json.h"
#include "common/random.h"

namespace stoker::checkpoint {
namespace {

constexpr Bytes kBatchSize = mebibytes(64);
constexpr std::string_view kReservedName = "__metadata__";

/// The length of the header, and the header, padded so that the data is aligned.
Result<std::string> encode_header(const TensorSelection& selection, std::string_view prefix) {
  // Tied weights are noted as `safetensors.torch.save_model` notes them.
  nlohmann::json header = {{kReservedName, selection.tied}};
  header[kReservedName]["format"] = "pt";
  uint64_t offset = 0;
  for (const Item* item : selection.tensors) {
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
                    {"data_offsets", {offset, offset + whole_size(*item).count}}};
    offset += whole_size(*item).count;
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  text.append(-text.size() % sizeof(uint64_t), ' ');
  const uint64_t length = text.size();
  return std::string(text_of(std::as_bytes(std::span(&length, 1)))) + text;
}

Result<Bytes> write_file(Snapshot& snapshot, File& file, const TensorSelection& selection,
                         const ExportOptions& options, const Progress& progress) {
  STOKER_ASSIGN(const std::string header, encode_header(selection, options.prefix));
  std::span<const Item* const> tensors = selection.tensors;
  STOKER_TRY(file.write_at(0, bytes_of(header)));
  Bytes written{header.size()};
  std::vector<std::byte> batch;
  while (!tensors.empty()) {
    size_t count = 1;
    uint64_t size = whole_size(*tensors[0]).count;
    while (count < tensors.size() && size + whole_size(*tensors[count]).count <= kBatchSize.count) {
      size += whole_size(*tensors[count++]).count;
    }
    batch.resize(size);
    std::vector<ReadRequest> requests;
    std::byte* to = batch.data();
    for (const Item* item : tensors.first(count)) {
      requests.push_back({item->key, std::exchange(to, to + whole_size(*item).count)});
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

/// Returns the key whose bytes every piece of a tensor shares, if there is one.
const Item* tied_to(const Contents& contents, std::span<const Contents::Piece> pieces) {
  const Item* found = nullptr;
  for (const Contents::Piece piece : pieces) {
    const Item& item = contents.item(piece);
    if (!item.alias_of) {
      return nullptr;
    }
    const Item& original = contents.item({piece.rank, *item.alias_of});
    if (original.shape != item.shape || original.dtype != item.dtype ||
        original.piece != item.piece || (found != nullptr && found->key != original.key)) {
      return nullptr;
    }
    found = &original;
  }
  return found;
}

}  // namespace

Bytes whole_size(const Item& item) { return {element_count(item.shape) * item.dtype->size}; }

Result<TensorSelection> select_tensors(const Contents& contents, const ExportOptions& options,
                                       const std::function<bool(const Item&)>& may_leave_out) {
  if (options.rank >= contents.parts().size()) {
    return fail(Code::kInvalidArgument, "the checkpoint has {} ranks, so no rank {}",
                contents.parts().size(), options.rank);
  }
  TensorSelection selection;
  // For the key that holds a tensor's bytes, the first name under which they were selected. The key
  // itself may lack the prefix.
  std::map<std::string_view, std::string> names;
  for (const std::vector<Contents::Piece>& all : contents.keys()) {
    const std::string& key = contents.item(all[0]).key;
    const std::span<const Contents::Piece> pieces = contents.find(key, options.rank);
    if (!key.starts_with(options.prefix) || pieces.empty()) {
      continue;
    }
    const Item& item = contents.item(pieces[0]);
    if (!item.loads_as_tensor()) {
      ++selection.values_left_out;
      continue;
    }
    const Item* original = tied_to(contents, pieces);
    const std::string name = key.substr(options.prefix.size());
    const auto [first, is_new] = names.emplace(original != nullptr ? original->key : key, name);
    if (!is_new && may_leave_out(item)) {
      selection.tied[name] = first->second;
    } else {
      selection.tensors.push_back(&item);
    }
  }
  if (selection.tensors.empty()) {
    return fail(Code::kNotFound, "the checkpoint has no tensor whose key starts with '{}'",
                options.prefix);
  }
  return selection;
}

Result<Bytes> write_safetensors(Snapshot& snapshot, FileSystem& files, const Path& path,
                                TensorSelection selection, const ExportOptions& options,
                                const Progress& progress) {
  // The format allows no padding, so this order is what keeps every tensor aligned.
  std::ranges::stable_sort(selection.tensors, std::greater(),
                           [](const Item* item) { return item->dtype->size; });
  STOKER_ASSIGN(const auto file, files.open(path, OpenMode::kCreateNew, Caching::kBuffered));
  return write_file(snapshot, *file, selection, options, progress);
}

Status export_through_draft(FileSystem& files, const Path& path,
                            const std::function<Status(const Path& draft)>& write) {
  const Path draft = path.parent_path() / fmt::format(".{}.tmp", random_hex(8));
  const auto write_and_rename = [&]() -> Status {
    STOKER_TRY(write(draft));
    STOKER_TRY(files.rename(draft, path));
    return files.sync_directory(path.parent_path());
  };
  if (const Status written = write_and_rename(); !written) {
    (void)files.remove(draft);
    return within(fmt::format("cannot export to {}", path), written.error());
  }
  return {};
}

Result<Exported> export_safetensors(Snapshot& snapshot, FileSystem& files, const Path& path,
                                    const ExportOptions& options, const Progress& progress) {
  STOKER_ASSIGN(const TensorSelection selection,
                select_tensors(snapshot.contents(), options, [](const Item&) { return true; }));
  Exported exported{.tensors = selection.tensors.size(),
                    .values_left_out = selection.values_left_out};
  STOKER_TRY(export_through_draft(files, path, [&](const Path& draft) -> Status {
    STOKER_ASSIGN(exported.size,
                  write_safetensors(snapshot, files, draft, selection, options, progress));
    return {};
  }));
  return exported;
}

}  // namespace stoker::checkpoint
