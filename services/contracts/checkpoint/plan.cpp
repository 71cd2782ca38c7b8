#include "services/contracts/checkpoint/plan.h"

#include <algorithm>

#include "common/bytes.h"
#include "services/contracts/checkpoint/pickle_writer.h"

namespace stoker::checkpoint {
namespace {

/// A plan goes to the stager in one message, which must have room for the rest of its request.
constexpr Bytes kLargestDescription = mebibytes(60);

/// Estimates from above how many bytes an item takes in that message.
Bytes description_size(const Item& item) {
  const auto text = [](std::string_view letters) { return ((letters.size() / 8) + 1) * 8; };
  constexpr uint64_t kFixed = 152;
  constexpr uint64_t kPerAxisOrPathElement = 24;
  uint64_t size = kFixed + text(item.key) + text(item.device) +
                  (item.loads_as.empty() ? 0 : text(item.loads_as)) +
                  (kPerAxisOrPathElement * (item.shape.size() + item.path.size()));
  for (const auto& element : item.path) {
    if (const auto* name = std::get_if<std::string>(&element)) {
      size += text(*name);
    }
  }
  return {size};
}

Status check_description(const std::vector<Item>& items) {
  Bytes size;
  for (const Item& item : items) {
    size += description_size(item);
  }
  if (size > kLargestDescription) {
    return fail(Code::kInvalidArgument,
                "the names and shapes of this rank's {} tensors and values take {}, over the limit "
                "of {}; stack small tensors into larger ones, or save them apart",
                items.size(), size, kLargestDescription);
  }
  return {};
}

/// Pushes a dense CPU tensor whose storage is the archive's entry "data/0".
void push_tensor(PickleWriter& pickle, const Item& item) {
  pickle.global("torch._utils", "_rebuild_tensor_v3");
  pickle.begin_tuple();
  pickle.begin_tuple();
  pickle.string("storage");
  pickle.global("torch.storage", "UntypedStorage");
  pickle.string("0");
  pickle.string("cpu");
  pickle.integer(static_cast<int64_t>(item.tensor_bytes()));
  pickle.end_tuple();
  pickle.persistent();
  pickle.integer(0);  // storage offset
  pickle.integer_tuple(item.piece.sizes);
  pickle.integer_tuple(dense_strides(item.piece.sizes));
  pickle.boolean(false);  // requires_grad
  pickle.global("collections", "OrderedDict");
  pickle.integer_tuple({});
  pickle.call();  // no backward hooks
  pickle.global("torch", item.dtype->name);
  pickle.end_tuple();
  pickle.call();
}

/// Returns the pickle of an item's tensor, or of the value whose bytes that tensor carries.
std::string tensor_pickle(const Item& item) {
  PickleWriter pickle;
  if (item.loads_as.empty()) {
    push_tensor(pickle, item);
    return std::move(pickle).finish();
  }
  if (item.loads_as == "bytes" || item.loads_as == "bytearray") {
    pickle.global("builtins", item.loads_as);
    pickle.begin_tuple();
  } else {
    pickle.global("numpy", "ndarray");
    pickle.begin_tuple();
    pickle.integer_tuple(std::span(item.shape).first(item.shape.size() - 1));
    pickle.string(item.loads_as);
  }
  // The last argument is a buffer, which an array is and a tensor is not.
  pickle.global("numpy", "asarray");
  pickle.begin_tuple();
  push_tensor(pickle, item);
  pickle.end_tuple();
  pickle.call();
  pickle.end_tuple();
  pickle.call();
  return std::move(pickle).finish();
}

Record walk_record(const Item& item, uint64_t size, ImageSink& sink) {
  Record record;
  record.offset = sink.position();
  if (item.kind == Kind::kBytes) {
    record.payload = {record.offset, size, sink.payload(size)};
  } else {
    ZipWriter zip(sink);
    if (item.is_tensor()) {
      zip.add("data.pkl", tensor_pickle(item));
    }
    record.payload = zip.add_payload(item.is_tensor() ? "data/0" : "data.pkl", size);
    zip.add("byteorder", "little");
    zip.add("version", "3\n");
    zip.finish();
  }
  record.length = sink.position() - record.offset;
  return record;
}

/// Collects the framing of one record.
class FramingCollector final : public ImageSink {
 public:
  FramingCollector(uint64_t offset, uint32_t crc) : ImageSink(offset), crc_(crc) {}

  Framing collected;

 private:
  void on_framing(uint64_t /*offset*/, std::string_view bytes) override {
    (is_past_payload_ ? collected.tail : collected.head) += bytes;
  }
  uint32_t on_payload(uint64_t /*offset*/, uint64_t /*size*/) override {
    is_past_payload_ = true;
    return crc_;
  }

  uint32_t crc_;
  bool is_past_payload_ = false;
};

}  // namespace

Framing frame_tensor(const Item& item, uint64_t offset, uint32_t crc) {
  FramingCollector sink(offset, crc);
  walk_record(item, item.tensor_bytes(), sink);
  return std::move(sink.collected);
}

Result<std::shared_ptr<const Plan>> Plan::make(std::vector<Item> items, Container container) {
  STOKER_TRY(validate(items));
  STOKER_TRY(check_description(items));
  if (container != Container::kRecords && !std::ranges::all_of(items, &Item::is_tensor)) {
    return fail(Code::kInvalidArgument, "every entry of a lone file must have a fixed size");
  }
  return std::shared_ptr<const Plan>(new Plan(std::move(items), container));
}

Plan::Plan(std::vector<Item> items, Container container)
    : items_(std::move(items)), container_(container) {
  ImageSink measure;
  const std::vector<Record> records = walk_tensors(measure);
  tensors_end_ = measure.position();
  for (size_t i = 0; i < items_.size(); ++i) {
    if (items_[i].is_tensor()) {
      const Payload& payload = records[i].payload;
      tensors_.push_back({payload.offset, items_[i].alias_of ? 0 : payload.size});
    } else {
      value_items_.push_back(i);
    }
  }
}

Result<Plan::Tail> Plan::place(const TailSizes& sizes) const {
  if (sizes.values.size() != value_items_.size()) {
    return fail(Code::kInvalidArgument, "the plan has {} values, and {} were given",
                value_items_.size(), sizes.values.size());
  }
  if (is_lone_file() && sizes.structure != 0) {
    return fail(Code::kInvalidArgument, "a lone file has no place for a structure");
  }
  Tail tail;
  ImageSink measure(tensors_end_);
  for (size_t i = 0; i < value_items_.size() && measure.position() <= kMaxBytes; ++i) {
    const uint64_t size = std::min(sizes.values[i], kMaxBytes);
    tail.value_offsets.push_back(
        walk_record(items_[value_items_[i]], size, measure).payload.offset);
  }
  tail.structure_offset = measure.position();
  tail.file_size = tail.structure_offset + std::min(sizes.structure, kMaxBytes);
  if (tail.file_size >= kMaxBytes) {
    return fail(Code::kInvalidArgument, "one rank may save 1 PiB at most");
  }
  return tail;
}

Layout Plan::walk(const TailSizes& sizes, ImageSink& sink) const {
  Layout layout;
  layout.records = walk_tensors(sink);
  for (size_t i = 0; i < value_items_.size(); ++i) {
    layout.records[value_items_[i]] = walk_record(items_[value_items_[i]], sizes.values[i], sink);
  }
  layout.structure = {sink.position(), sizes.structure, sink.payload(sizes.structure)};
  layout.size = sink.position();
  return layout;
}

std::vector<Record> Plan::walk_tensors(ImageSink& sink) const {
  std::vector<Record> records(items_.size());
  ZipWriter archive(sink);
  for (size_t i = 0; i < items_.size(); ++i) {
    const Item& item = items_[i];
    if (item.alias_of) {
      records[i] = records[*item.alias_of];
    } else if (container_ == Container::kArchive) {
      records[i].payload = archive.add_payload(item.key, item.tensor_bytes());
    } else if (container_ == Container::kPlain) {
      const uint64_t offset = sink.position();
      records[i].payload = {offset, item.tensor_bytes(), sink.payload(item.tensor_bytes())};
    } else if (item.is_tensor()) {
      records[i] = walk_record(item, item.tensor_bytes(), sink);
    }
  }
  if (container_ == Container::kArchive) {
    archive.finish();
  }
  return records;
}

}  // namespace stoker::checkpoint
