#include "checkpoint_stager/storage/dcp_metadata.h"

#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/pickle_writer.h"

namespace stoker::checkpoint {
namespace {

using Pieces = std::vector<Contents::Piece>;

constexpr std::string_view kMetadata = "torch.distributed.checkpoint.metadata";
constexpr std::string_view kFileSystem = "torch.distributed.checkpoint.filesystem";

/// Returns the pieces of a key that DCP is told of, which are those of the lowest holder. Empty
/// pieces are left out, since DCP finds a piece by its offsets and an empty one may share them with
/// a real one.
Pieces visible_pieces(const Contents& contents, const Pieces& all) {
  Pieces pieces;
  for (const Contents::Piece piece : all) {
    if (piece.holder == all.front().holder &&
        element_count(contents.item(piece).piece.sizes) != 0) {
      pieces.push_back(piece);
    }
  }
  return pieces.empty() ? Pieces{all.front()} : pieces;
}

/// Begins an instance of a dataclass. Its fields go between this and `end_fields`.
void begin_fields(PickleWriter& out, std::string_view module, std::string_view name) {
  out.begin_object(module, name);
  out.begin_dict();
}

void end_fields(PickleWriter& out) {
  out.end_dict();
  out.end_object();
}

void size_field(PickleWriter& out, std::string_view name, const Shape& shape) {
  out.string(name);
  out.global("torch", "Size");
  out.begin_tuple();
  out.integer_tuple(shape);
  out.end_tuple();
  out.call();
}

void tensor_properties(PickleWriter& out, const Dtype& dtype) {
  out.begin_object(kMetadata, "TensorProperties");
  out.begin_tuple();
  out.global("torch", dtype.name);
  out.global("torch", "strided");
  out.boolean(false);  // requires_grad
  out.global(kMetadata, "_MEM_FORMAT_ENCODING");
  out.integer_tuple(Shape{0});  // contiguous
  out.call();
  out.boolean(false);  // pin_memory
  out.end_tuple();
  out.end_object();
}

void describe_key(PickleWriter& out, const Contents& contents, const Pieces& pieces) {
  const Item& item = contents.item(pieces.front());
  out.string(item.key);
  begin_fields(out, kMetadata, item.is_tensor() ? "TensorStorageMetadata" : "BytesStorageMetadata");
  if (item.is_tensor()) {
    out.string("properties");
    tensor_properties(out, *item.dtype);
    size_field(out, "size", item.shape);
    out.string("chunks");
    out.begin_list();
    for (const Contents::Piece piece : pieces) {
      begin_fields(out, kMetadata, "ChunkStorageMetadata");
      size_field(out, "offsets", contents.item(piece).piece.offsets);
      size_field(out, "sizes", contents.item(piece).piece.sizes);
      end_fields(out);
    }
    out.end_list();
  }
  end_fields(out);
}

void place_in_state(PickleWriter& out, const Item& item) {
  out.string(item.key);
  out.begin_tuple();
  if (item.path.empty()) {
    out.string(item.key);
  }
  for (const auto& element : item.path) {
    if (const auto* name = std::get_if<std::string>(&element)) {
      out.string(*name);
    } else {
      out.integer(std::get<int64_t>(element));
    }
  }
  out.end_tuple();
}

void place_in_storage(PickleWriter& out, const Contents& contents, Contents::Piece piece) {
  const Item& item = contents.item(piece);
  begin_fields(out, kMetadata, "MetadataIndex");
  out.string("fqn");
  out.string(item.key);
  if (item.is_tensor()) {
    size_field(out, "offset", item.piece.offsets);
  }
  end_fields(out);
  begin_fields(out, kFileSystem, "_StorageInfo");
  out.string("relative_path");
  const Part& part = contents.parts()[piece.rank];
  out.string(part_file_name(part.save, piece.rank, part.files[contents.record(piece).file].suffix));
  out.string("offset");
  out.integer(static_cast<int64_t>(contents.record(piece).offset));
  out.string("length");
  out.integer(static_cast<int64_t>(contents.record(piece).length));
  end_fields(out);
}

}  // namespace

std::string encode_dcp_metadata(const Contents& contents) {
  PickleWriter out;
  const auto dict_field = [&](std::string_view name, const auto& write_key) {
    out.string(name);
    out.begin_dict();
    for (const Pieces& pieces : contents.keys()) {
      write_key(visible_pieces(contents, pieces));
    }
    out.end_dict();
  };
  begin_fields(out, kMetadata, "Metadata");
  dict_field("state_dict_metadata", [&](const Pieces& key) { describe_key(out, contents, key); });
  dict_field("planner_data",
             [&](const Pieces& key) { place_in_state(out, contents.item(key[0])); });
  dict_field("storage_data", [&](const Pieces& key) {
    for (const Contents::Piece piece : key) {
      place_in_storage(out, contents, piece);
    }
  });
  out.string("storage_meta");
  out.none();
  out.string("version");
  out.string("1.0.0");
  end_fields(out);
  return std::move(out).finish();
}

}  // namespace stoker::checkpoint
