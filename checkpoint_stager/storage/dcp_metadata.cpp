#include "checkpoint_stager/storage/dcp_metadata.h"

#include <algorithm>
#include <map>

#include "services/contracts/checkpoint/file_names.h"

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

/// Writes fields of the type `torch.Size`. Many pieces have the same, so each is pickled only once.
class SizeFields {
 public:
  explicit SizeFields(uint32_t first_memo) : first_memo_(first_memo) {}

  void write(PickleWriter& out, std::string_view name, const Shape& shape) {
    out.symbol(name);
    const auto [known, is_new] = memos_.try_emplace(shape, first_memo_ + memos_.size());
    if (!is_new) {
      out.recall(known->second);
      return;
    }
    out.global("torch", "Size");
    out.begin_tuple();
    out.integer_tuple(shape);
    out.end_tuple();
    out.call();
    out.remember(known->second);
  }

 private:
  uint32_t first_memo_;
  std::map<Shape, uint32_t> memos_;
};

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

void describe_key(PickleWriter& out, SizeFields& sizes, const Contents& contents,
                  const Pieces& pieces) {
  const Item& item = contents.item(pieces.front());
  begin_fields(out, kMetadata,
               item.loads_as_tensor() ? "TensorStorageMetadata" : "BytesStorageMetadata");
  if (item.loads_as_tensor()) {
    out.symbol("properties");
    tensor_properties(out, *item.dtype);
    sizes.write(out, "size", item.shape);
    out.symbol("chunks");
    out.begin_list();
    for (const Contents::Piece piece : pieces) {
      begin_fields(out, kMetadata, "ChunkStorageMetadata");
      sizes.write(out, "offsets", contents.item(piece).piece.offsets);
      sizes.write(out, "sizes", contents.item(piece).piece.sizes);
      end_fields(out);
    }
    out.end_list();
  }
  end_fields(out);
}

void place_in_state(PickleWriter& out, const Item& item) {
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

void describe_record(PickleWriter& out, uint32_t first_file_memo, const Record& record) {
  begin_fields(out, kFileSystem, "_StorageInfo");
  out.symbol("relative_path");
  out.recall(first_file_memo + record.file);
  out.symbol("offset");
  out.integer(static_cast<int64_t>(record.offset));
  out.symbol("length");
  out.integer(static_cast<int64_t>(record.length));
  end_fields(out);
}

}  // namespace

DcpMetadata::DcpMetadata(const Contents& contents) : file_memos_{PickleWriter::kFirstMemo} {
  for (const Part& part : contents.parts()) {
    file_memos_.push_back(file_memos_.back() + static_cast<uint32_t>(part.files.size()));
  }
  PickleWriter& out = placed_;
  const uint32_t first_key_memo = file_memos_.back();
  SizeFields sizes(first_key_memo + static_cast<uint32_t>(contents.keys().size()));
  const auto begin_dict_field = [&](std::string_view name, const auto& write_key) {
    out.string(name);
    out.begin_dict();
    for (uint32_t memo = first_key_memo; const Pieces& pieces : contents.keys()) {
      write_key(pieces, memo++);
    }
  };
  begin_fields(out, kMetadata, "Metadata");
  begin_dict_field("state_dict_metadata", [&](const Pieces& pieces, uint32_t key_memo) {
    out.string(contents.item(pieces.front()).key);
    out.remember(key_memo);
    describe_key(out, sizes, contents, visible_pieces(contents, pieces));
  });
  out.end_dict();
  begin_dict_field("planner_data", [&](const Pieces& pieces, uint32_t key_memo) {
    out.recall(key_memo);
    place_in_state(out, contents.item(pieces.front()));
  });
  out.end_dict();
  begin_dict_field("storage_data", [&](const Pieces& pieces, uint32_t key_memo) {
    for (const Contents::Piece piece : visible_pieces(contents, pieces)) {
      const Item& item = contents.item(piece);
      if (!item.loads_as_tensor()) {
        values_.push_back(piece);
        continue;
      }
      begin_fields(out, kMetadata, "MetadataIndex");
      out.symbol("fqn");
      out.recall(key_memo);
      sizes.write(out, "offset", item.piece.offsets);
      end_fields(out);
      describe_record(out, file_memos_[piece.rank], contents.record(piece));
    }
  });
  std::ranges::stable_sort(values_, {}, &Contents::Piece::rank);
}

bool DcpMetadata::needs_items_of(uint32_t rank) const {
  return std::ranges::binary_search(values_, rank, {}, &Contents::Piece::rank);
}

std::string DcpMetadata::encode(std::span<const Part> parts) const {
  PickleWriter out;
  for (uint32_t rank = 0; rank < parts.size(); ++rank) {
    for (uint32_t memo = file_memos_[rank]; const DataFile& file : parts[rank].files) {
      out.string(part_file_name(parts[rank].save, rank, file.suffix));
      out.remember(memo++);
      out.pop();
    }
  }
  out.append(placed_);
  for (const Contents::Piece value : values_) {
    const Part& part = parts[value.rank];
    begin_fields(out, kMetadata, "MetadataIndex");
    out.symbol("fqn");
    out.string(part.items[value.index].key);
    end_fields(out);
    describe_record(out, file_memos_[value.rank], part.layout.records[value.index]);
  }
  out.end_dict();
  out.string("storage_meta");
  out.none();
  out.string("version");
  out.string("1.0.0");
  end_fields(out);
  return std::move(out).finish();
}

}  // namespace stoker::checkpoint
