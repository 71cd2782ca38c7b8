// Checkpoints, in storage and in a slot.
#include "checkpoint_stager/save/save_messages.h"
#include "checkpoint_stager/storage/notices.h"
#include "checkpoint_stager/storage/step_describer.h"
#include "common/text.h"
#include "services/client/checkpoint/snapshot.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/piece_map.h"
#include "services/contracts/checkpoint/wire.h"
#include "tests/fuzz/call_script.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

using namespace checkpoint;

constexpr Bytes kSlotSize = kibibytes(16);

SaveInfo sample_save() { return {"0123456789abcdef", 1, 100, 1, 1'700'000'000}; }

std::shared_ptr<const Slot> empty_slot() {
  return std::make_shared<Slot>(Slot{1, must(SharedMemory::create("fuzz", kSlotSize))});
}

/// Puts a document's checksum right, as anyone who edits one can.
std::string with_checksum(std::string_view document) {
  constexpr std::size_t kPrefixSize = std::string_view(R"({"crc32":"01234567",)").size();
  const std::string_view rest = trim(document.substr(std::min(kPrefixSize, document.size())));
  return fmt::format(R"({{"crc32":"{:08x}",{})", crc32(rest), rest);
}

bool manifest(std::string_view input) {
  const auto read = decode_manifest(with_checksum(input));
  if (read) {
    const std::string text = encode_manifest(*read);
    expect(encode_manifest(must(decode_manifest(text))) == text, "a manifest reads back");
  }
  return read.ok();
}

std::string manifest_seed() { return encode_manifest({sample_save(), 4096, 7, {{3, 5}, true}}); }

bool rewinds(std::string_view input) {
  const auto read = decode_rewinds(with_checksum(input));
  if (read) {
    expect(must(decode_rewinds(encode_rewinds(*read))) == *read, "rewinds read back");
  }
  return read.ok();
}

std::string rewinds_seed() { return encode_rewinds({{100, 1'700'000'000, sample_save().attempt}}); }

bool lease(std::string_view input) {
  const Lease read = Lease::decode(input);
  expect(read.term > Duration::zero() && read.term <= 10min, "no lease is waited for without end");
  expect(printable(read.holder()) == read.holder(), "another host's name is safe to show");
  return read.pid != 0;
}

std::string lease_seed() { return Lease{.host = "node7", .pid = 412}.encode(); }

const Image& sample_image() {
  static const std::shared_ptr<Image> image = [] {
    const Item whole{
        .key = "w", .dtype = find_dtype("float32"), .shape = {2, 3}, .piece = Box::whole({2, 3})};
    std::vector items(4, whole);
    items[0].piece = {{0, 0}, {2, 1}};
    items[1].piece = {{0, 1}, {2, 2}};
    items[2].key = items[3].key = "tied";
    items[3].alias_of = 2;
    items[3].per_rank = items[2].per_rank = true;
    items[3].holder = 1;
    items.push_back({.key = "epoch", .kind = Kind::kPickle, .path = {"state", 0}});
    auto made = must(Image::make(empty_slot(), must(Plan::make(items)), {{8}, 16}, {}));
    made->frame_and_scan(true);
    return made;
  }();
  return *image;
}

/// Reads all that the index offers of the sample's data file.
bool restore(const Part& part, std::string_view index) {
  const Step step{fresh_folder("step-100"), StepStatus::kCommitted, part.save};
  write_file(step.path / part_file_name(part.save, 0, kIndexSuffix), index);
  write_file(step.path / part_file_name(part.save, 0, kDataSuffix),
             text_of(sample_image().bytes()));
  const auto opened = Snapshot::open(local_file_system(), step, std::nullopt);
  if (!opened) {
    return false;
  }
  Snapshot& snapshot = **opened;
  expect(!StepDescriber().describe(snapshot.contents()).metadata.empty(),
         "a step can be described to DCP");
  expect(!snapshot.verify({}).empty(), "a step with no manifest fails to verify");
  bool whole = snapshot.structure(0).ok();
  for (const Item& item : part.items) {
    if (!item.is_tensor()) {
      whole &= snapshot.values({&item.key, 1}, 0).ok();
    } else if (const uint64_t size = element_count(item.shape) * item.dtype->size;
               size <= kSlotSize.count) {
      std::vector<std::byte> tensor(size);
      whole &= snapshot.read({{{item.key, tensor.data()}}}, item.holder.value_or(0)).ok();
    }
  }
  return whole;
}

bool part_index(std::string_view input) {
  const auto part = decode_index(with_checksum(input));
  if (!part) {
    return false;
  }
  const std::string text =
      encode_index(part->save, part->rank, part->items, part->layout, part->files);
  expect(must(decode_index(text)).items == part->items, "an index reads back");
  // A restore makes room for each rank, which near the limit of ranks is more than a run allows.
  return part->save.world_size <= kMaxWorldSize / 16 && restore(*part, text);
}

std::string part_index_seed() { return must(sample_image().index(sample_save(), 0)); }

bool piece_map(std::string_view input) {
  const auto map = PieceMap::decode(with_checksum(input));
  return map && !map->first_ranks(1).empty() &&
         !map->ranks_within("w", 0, Box::whole({2, 3})).empty();
}

std::string piece_map_seed() {
  return PieceMap::encode(must(Contents::join({must(decode_index(part_index_seed()))})));
}

/// The input is a request to seal a slot, as text.
bool slot_image(std::string_view input) {
  rpc::Outgoing<schema::StagerSeal::Request> seal;
  if (!decode_text(input, seal.get())) {
    return false;
  }
  const auto plan = read_plan(seal->getPlan());
  const auto made = plan ? read_image(empty_slot(), *plan, seal.get()) : plan.error();
  if (!made) {
    return false;
  }
  Image& image = **made;
  image.frame_and_scan(true);
  if (image.plan().container() != Container::kRecords) {
    return image.framing_outcome().ok();  // Only a file of records has an index.
  }
  Part part = must(decode_index(must(image.index(sample_save(), 0))));
  expect(part.layout.size == image.size().count, "an index covers its whole file");
  expect(seal->hasChecksums() || part.files[0].crc == crc32(image.bytes()),
         "a file has the checksum that its index gives");
  const auto contents = Contents::join({std::move(part)});
  return contents && !StepDescriber().describe(*contents).metadata.empty();
}

/// A file's name, and from the second line its contents.
bool notice(std::string_view input) {
  const std::string_view name = input.substr(0, input.find('\n'));
  if (const auto numbered = parse_numbered_name(name)) {
    expect(numbered->style != NumberedName::Style::kOwn ||
               name.ends_with(step_directory_name(numbered->step)),
           "a step has one name");
    return true;
  }
  const auto parsed = parse_part_file_name(name);
  if (!parsed || name.size() > 255 || name.find('/') != std::string_view::npos) {
    return false;
  }
  const Path folder = fresh_folder("notices");
  write_file(folder / name, input.substr(std::min(name.size() + 1, input.size())));
  const auto refusal = find_refusal(local_file_system(), folder, sample_save());
  expect(!refusal || printable(refusal->error.message) == refusal->error.message,
         "another host's words are safe to show");
  return refusal.has_value();
}

}  // namespace

std::vector<Target> checkpoint_targets() {
  return {{"manifest", manifest, manifest_seed},
          {"rewinds", rewinds, rewinds_seed},
          {"lease", lease, lease_seed},
          {"part-index", part_index, part_index_seed},
          {"piece-map", piece_map, piece_map_seed},
          {"slot-image", slot_image},
          {"notice", notice}};
}

}  // namespace stoker::fuzz
