#include "services/client/checkpoint/snapshot.h"

#include <algorithm>
#include <tuple>

#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/peer_part.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"
#include "services/contracts/checkpoint/tiling.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kReturnTime = 5s;
constexpr Bytes kMaxMetadataSize = gibibytes(4);
constexpr size_t kMostFilesHeld = 64;

Scatter into_string(std::string& text, const Payload& payload) {
  text.resize(payload.size);
  const Box all = Box::whole({static_cast<int64_t>(payload.size)});
  return {all, all, reinterpret_cast<std::byte*>(text.data()), {1}, 1};
}

/// Returns where an item lies, or the structure if no item is given.
Record record_of(const Part& part, std::optional<uint32_t> item) {
  const Payload& structure = part.layout.structure;
  return item ? part.layout.records[*item] : Record{structure.offset, structure.size, structure};
}

std::string name_of(const Part& part, std::optional<uint32_t> item) {
  return item ? fmt::format("'{}'", part.items[*item].key) : "the state's structure";
}

/// Returns what one data file holds of a part, in the form that `record_of` takes, by offset.
std::vector<std::optional<uint32_t>> items_in_file(const Part& part, uint32_t file) {
  std::vector<std::optional<uint32_t>> items;
  for (uint32_t i = 0; i < part.items.size(); ++i) {
    if (!part.items[i].alias_of && part.layout.records[i].file == file) {
      items.emplace_back(i);
    }
  }
  if (file == 0) {
    items.emplace_back();
  }
  std::ranges::stable_sort(items, {}, [&](auto item) { return record_of(part, item).offset; });
  return items;
}

bool is_same_payload(const Record& one, const Record& other) {
  return one.payload.size == other.payload.size && one.payload.crc == other.payload.crc;
}

/// Whether those pieces cover a region of their tensor exactly once.
bool cover(const Contents& contents, std::span<const Contents::Piece> pieces, const Box& region) {
  Tiling tiling;
  for (const Contents::Piece piece : pieces) {
    Box within = contents.item(piece).piece;
    if (!Scatter::intersect(within, region)) {
      continue;
    }
    for (size_t axis = 0; axis < within.sizes.size(); ++axis) {
      const int64_t start = within.offsets[axis] - region.offsets[axis];
      within.offsets[axis] = std::max<int64_t>(start, 0);
      within.sizes[axis] =
          std::min(start + within.sizes[axis], region.sizes[axis]) - within.offsets[axis];
    }
    tiling.add(within);
  }
  return element_count(region.sizes) == 0 ||
         tiling.verdict(region.sizes) == Tiling::Verdict::kExact;
}

Error truncated(const Part& part, uint32_t file, const Path& path, Bytes size) {
  const auto items = items_in_file(part, file);
  const auto lost = std::ranges::find_if(items, [&](auto item) {
    const Record record = record_of(part, item);
    return record.offset + record.length > size.count;
  });
  return fail(Code::kCorrupt, "{} is truncated: it has {} of its {} bytes{}", path, size.count,
              part.files[file].size,
              lost == items.end() ? "" : ", and ends within " + name_of(part, *lost));
}

}  // namespace

Snapshot::Snapshot(FileSystem& files, Step step)
    : files_(files),
      step_(std::move(step)),
      borrowed_(step_.save.world_size),
      contents_(step_.save.world_size) {}

Snapshot::~Snapshot() { close(); }

Result<std::unique_ptr<Snapshot>> Snapshot::open(FileSystem& files, const Step& step,
                                                 const std::optional<Stack>& memory,
                                                 Indexes indexes) {
  if (!step.readable()) {
    return step.problem.value_or(
        step.status == StepStatus::kForeign
            ? fail(Code::kUnsupported, "{} was not written by Stoker: it has no {}", step.path,
                   kManifestName)
            : fail(Code::kNotFound, "{} is incomplete: it was never committed", step.path));
  }
  std::unique_ptr<Snapshot> snapshot(new Snapshot(files, step));
  if (memory && step.in_memory) {
    snapshot->stager_ = step.stager.lock();
    if (!snapshot->stager_) {
      snapshot->stager_ = reach_running_stager(*memory);
    }
  }
  // A step that lacks a file should fail before anything is overwritten, so it is opened whole.
  if (indexes == Indexes::kAsNeeded && step.save.world_size > 1 &&
      step.status == StepStatus::kCommitted && !step.is_known_damaged) {
    Result<PieceMap> map = PieceMap::read(files, step.path, step.save);
    if (map) {
      snapshot->map_ = *std::move(map);
      return snapshot;
    }
    if (!is_damage(map.error()) && map.error().code != Code::kUnsupported) {
      return map.error();
    }
  }
  STOKER_TRY(snapshot->open_all_parts());
  return snapshot;
}

Status Snapshot::open_part(uint32_t rank) {
  if (rank >= step_.save.world_size || contents_.has_part(rank)) {
    return {};
  }
  Result<Part> part = borrow(rank);
  if (!part && part.error().code != Code::kCancelled && source_of(rank) == Source::kPeer) {
    part = open_at_peer(rank);
  }
  if (!part && part.error().code != Code::kCancelled && step_.status != StepStatus::kStaged) {
    part = open_stored(rank);
  }
  STOKER_TRY(part);
  nearest_ = std::min(nearest_, source_of(rank));
  const Status added = contents_.add(rank, *std::move(part));
  return added ? added : fail(Code::kCorrupt, "{}: {}", step_.path, added.error().message);
}

Status Snapshot::open_parts(std::span<const uint32_t> ranks) {
  for (const uint32_t rank : ranks) {
    STOKER_TRY(open_part(rank));
  }
  return {};
}

Status Snapshot::open_all_parts() {
  if (has_all_parts_) {
    return {};
  }
  for (uint32_t rank = 0; rank < step_.save.world_size; ++rank) {
    STOKER_TRY(open_part(rank));
  }
  if (const Status covered = contents_.check_coverage(); !covered) {
    return fail(Code::kCorrupt, "{}: {}", step_.path, covered.error().message);
  }
  has_all_parts_ = true;
  return {};
}

Status Snapshot::open_first_pieces(uint32_t rank) {
  STOKER_TRY(open_part(rank));
  return has_all_parts_ ? Status() : open_parts(map_.first_ranks(rank));
}

Result<std::span<const Contents::Piece>> Snapshot::find(const std::string& key, uint32_t rank) {
  if (contents_.find(key, rank).empty()) {
    STOKER_TRY(open_part(rank));
  }
  if (contents_.find(key, rank).empty()) {
    const std::optional<uint32_t> first = map_.first_rank(key, rank);
    STOKER_TRY(first ? open_part(*first) : open_all_parts());
  }
  return contents_.find(key, rank);
}

// The map is only advice. If the parts that it names do not cover the region, all are opened.
Status Snapshot::open_region(const std::string& key, uint32_t rank, const Box& region) {
  const auto is_open = [&] {
    return has_all_parts_ || cover(contents_, contents_.find(key, rank), region);
  };
  if (is_open()) {
    return {};
  }
  STOKER_TRY(open_part(rank));
  STOKER_TRY(open_parts(map_.ranks_within(key, rank, region)));
  return is_open() ? Status() : open_all_parts();
}

Result<Part> Snapshot::borrow(uint32_t rank) {
  if (!stager_) {
    return fail(Code::kNotFound, "step {} is no longer in memory", step_.save.step);
  }
  rpc::Request<schema::StagerBorrow> request;
  request->setAttempt(step_.save.attempt);
  request->setSequence(step_.save.sequence);
  request->setRank(rank);
  const auto answered = stager_->call<schema::StagerBorrow>(request, Deadline::never());
  if (!answered && answered.error().code == Code::kUnavailable) {
    // A stager that stops writes its steps first, so the caller should list them again.
    return fail(Code::kNotFound, "step {} is no longer in memory: {}", step_.save.step,
                answered.error().message);
  }
  STOKER_ASSIGN(const auto reply, answered);
  std::vector<Fd> descriptors = reply.take_descriptors();
  if (descriptors.size() != 1) {
    return fail(Code::kInternal, "the stager lent a part without its memory");
  }
  STOKER_ASSIGN(Part part, decode_index(rpc::view(reply->getIndex())));
  STOKER_ASSIGN(SharedMemory memory,
                SharedMemory::map(std::move(descriptors[0]), SharedMemory::Access::kRead));
  memory.close_descriptor();
  borrowed_[rank] = std::move(memory);
  opened_in_memory_.try_emplace(rank);
  return part;
}

Result<Part> Snapshot::open_at_peer(uint32_t rank) {
  Result<Part> part = PeerPart(*stager_, step_.save, rank).index();
  if (part) {
    opened_in_memory_.try_emplace(rank);
  } else {
    // Stop using the peer, so that one that has fallen silent is waited for only once.
    step_.at_peer.clear();
  }
  return part;
}

Source Snapshot::source_of(uint32_t rank) const {
  if (borrowed_[rank]) {
    return Source::kMemory;
  }
  return stager_ && step_.at_peer.contains(rank) ? Source::kPeer : Source::kStorage;
}

Result<Part> Snapshot::open_stored(uint32_t rank) {
  Result<Part> part = read_index(files_, step_.path, step_.save, rank);
  if (!part) {
    return explain_missing(part.error());
  }
  for (uint32_t number = 0; number < part->files.size(); ++number) {
    auto file = open_data(*part, number);
    if (!file) {
      return explain_missing(file.error());
    }
    STOKER_ASSIGN(const Bytes size, with_retries([&] { return (*file)->size(); }));
    if (size.count < part->files[number].size) {
      return truncated(*part, number, data_path(*part, number), size);
    }
    if (data_files_.size() < kMostFilesHeld) {
      data_files_[{rank, number}] = *std::move(file);
    }
  }
  return part;
}

Result<const Part*> Snapshot::part_to_read(uint32_t rank) {
  const Part& opened = contents_.parts()[rank];
  const auto found = opened_in_memory_.find(rank);
  if (found == opened_in_memory_.end() || source_of(rank) != Source::kStorage) {
    return &opened;
  }
  std::optional<Part>& stored = found->second;
  if (!stored) {
    STOKER_ASSIGN(Part part, open_stored(rank));
    if (!std::ranges::equal(part.items, opened.items, {}, &Item::key, &Item::key) ||
        !std::ranges::equal(part.layout.records, opened.layout.records, is_same_payload) ||
        part.layout.structure.size != opened.layout.structure.size) {
      return fail(Code::kCorrupt, "rank {}'s part in {} is not the one that its stager had", rank,
                  step_.path);
    }
    stored = std::move(part);
  }
  return &*stored;
}

Result<std::string> Snapshot::structure(uint32_t rank) {
  if (rank >= step_.save.world_size) {
    return fail(Code::kInvalidArgument, "{} was saved by {} ranks, so it has no rank {}",
                step_.path, step_.save.world_size, rank);
  }
  STOKER_TRY(open_part(rank));
  std::string text;
  const Payload& payload = contents_.parts()[rank].layout.structure;
  STOKER_TRY(fetch({{rank, std::nullopt, into_string(text, payload)}}));
  return text;
}

Result<std::vector<std::string>> Snapshot::values(std::span<const std::string> keys,
                                                  uint32_t rank) {
  std::vector<std::string> values(keys.size());
  std::vector<WantedPayload> wants;
  for (size_t i = 0; i < keys.size(); ++i) {
    STOKER_ASSIGN(const std::span<const Contents::Piece> pieces, find(keys[i], rank));
    if (pieces.empty() || contents_.item(pieces[0]).is_tensor()) {
      return fail(Code::kNotFound, "{} has no value '{}' for rank {}", step_.path, keys[i], rank);
    }
    const Payload& payload = contents_.record(pieces[0]).payload;
    wants.push_back({pieces[0].rank, pieces[0].index, into_string(values[i], payload)});
  }
  STOKER_TRY(fetch(std::move(wants)));
  return values;
}

Status Snapshot::read(std::span<const ReadRequest> requests, uint32_t rank) {
  std::vector<WantedPayload> wants;
  for (const ReadRequest& request : requests) {
    STOKER_ASSIGN(const std::span<const Contents::Piece> pieces, find(request.key, rank));
    if (pieces.empty() || !contents_.item(pieces[0]).is_tensor()) {
      return fail(Code::kNotFound, "{} has no tensor '{}' for rank {}", step_.path, request.key,
                  rank);
    }
    const Shape& shape = contents_.item(pieces[0]).shape;
    const Box region = request.region.value_or(Box::whole(shape));
    if (!region.lies_within(shape) ||
        (request.strides && request.strides->size() != shape.size())) {
      return fail(Code::kInvalidArgument, "'{}' is {}, which has no region at {} with sizes {}",
                  request.key, to_string(shape), to_string(region.offsets),
                  to_string(region.sizes));
    }
    const Shape strides = request.strides.value_or(dense_strides(region.sizes));
    STOKER_TRY(open_region(request.key, rank, region));
    for (const Contents::Piece piece : contents_.find(request.key, rank)) {
      const Item& item = contents_.item(piece);
      if (!Scatter::intersect(item.piece, region)) {
        continue;
      }
      if (request.to == nullptr) {
        return fail(Code::kInvalidArgument, "the destination of '{}' is null", request.key);
      }
      wants.push_back({piece.rank, piece.index,
                       Scatter(item.piece, region, request.to, strides, item.dtype->size)});
    }
  }
  std::set<uint32_t> ranks;
  std::ranges::transform(wants, std::inserter(ranks, ranks.end()), &WantedPayload::rank);
  Status fetched = fetch(std::move(wants));
  for (const uint32_t read_from : ranks) {
    furthest_read_ = std::max(source(), source_of(read_from));
  }
  return fetched;
}

Status Snapshot::fetch(std::vector<WantedPayload> wants) {
  std::ranges::stable_sort(wants, {}, &WantedPayload::rank);
  for (std::span<WantedPayload> rest = wants; !rest.empty();) {
    const uint32_t rank = rest.front().rank;
    const std::span<WantedPayload> own =
        std::ranges::equal_range(rest, rank, {}, &WantedPayload::rank);
    const bool is_at_peer = source_of(rank) == Source::kPeer;
    Status fetched = fetch_from_part(rank, own);
    if (!fetched && is_at_peer && source_of(rank) != Source::kPeer) {
      fetched = fetch_from_part(rank, own);  // The peer has failed, and storage has the step too.
    }
    STOKER_TRY(fetched);
    rest = rest.subspan(own.size());
  }
  return {};
}

Status Snapshot::fetch_from_part(uint32_t rank, std::span<WantedPayload> wants) {
  STOKER_ASSIGN(const Part* part, part_to_read(rank));
  const auto location = [&](const WantedPayload& want) {
    const Record record = record_of(*part, want.item);
    return std::tuple(record.file, record.payload.offset, record.payload.size);
  };
  std::ranges::stable_sort(wants, {}, location);
  for (auto want = wants.begin(); want != wants.end();) {
    const uint32_t file = record_of(*part, want->item).file;
    std::vector<Extent> extents;
    std::vector<const WantedPayload*> firsts;
    for (; want != wants.end() && record_of(*part, want->item).file == file; ++want) {
      if (firsts.empty() || location(*firsts.back()) != location(*want)) {
        const Payload payload = record_of(*part, want->item).payload;
        firsts.push_back(&*want);
        extents.push_back({payload.offset, payload.size});
      }
      extents.back().destinations.push_back(want->destination);
    }
    STOKER_TRY(read_data(*part, file, extents, {}));
    for (size_t i = 0; i < extents.size(); ++i) {
      if (extents[i].crc != record_of(*part, firsts[i]->item).payload.crc) {
        return damaged(*part, firsts[i]->item);
      }
    }
  }
  return {};
}

Status Snapshot::read_data(const Part& part, uint32_t file, std::span<Extent> extents,
                           const Progress& progress) {
  if (const std::optional<SharedMemory>& memory = borrowed_[part.rank]) {
    return read_extents(memory->bytes(), extents, progress);
  }
  if (source_of(part.rank) == Source::kPeer) {
    Status read = read_extents(PeerPart(*stager_, step_.save, part.rank), extents, progress);
    if (!read && read.error().code != Code::kCancelled && step_.status != StepStatus::kStaged) {
      step_.at_peer.clear();
    }
    return read;
  }
  if (const auto held = data_files_.find({part.rank, file}); held != data_files_.end()) {
    return read_extents(*held->second, data_path(part, file), extents, progress);
  }
  const auto opened = open_data(part, file);
  return opened ? read_extents(**opened, data_path(part, file), extents, progress)
                : explain_missing(opened.error());
}

std::vector<Error> Snapshot::verify(const Progress& progress) {
  if (const Status opened = open_all_parts(); !opened) {
    return {opened.error()};
  }
  std::vector<Error> problems;
  for (const Part& part : contents_.parts()) {
    const Result<const Part*> read = part_to_read(part.rank);
    if (!read) {
      problems.push_back(read.error());
      continue;
    }
    for (uint32_t file = 0; file < (*read)->files.size(); ++file) {
      verify_data(**read, file, progress, problems);
    }
  }
  if (step_.status != StepStatus::kCommitted) {
    return problems;
  }
  // Steps of one rank have no map, and nor do those of earlier releases.
  if (const auto map = PieceMap::read(files_, step_.path, step_.save);
      !map && map.error().code != Code::kNotFound) {
    problems.push_back(map.error());
  }
  const Path path = step_.path / kMetadataName;
  const Result<Manifest> manifest = read_manifest(files_, step_.path);
  const Result<std::string> metadata =
      with_retries([&] { return read_file(files_, path, kMaxMetadataSize); });
  if (!metadata || !manifest) {
    problems.push_back(explain_missing(metadata ? manifest.error() : metadata.error()));
  } else if (crc32(*metadata) != manifest->metadata_crc) {
    problems.push_back(
        fail(Code::kCorrupt, "{} fails its checksum; only stock DCP reads it", path));
  }
  return problems;
}

void Snapshot::verify_data(const Part& part, uint32_t file, const Progress& progress,
                           std::vector<Error>& problems) {
  const std::vector<std::optional<uint32_t>> items = items_in_file(part, file);
  std::vector<Extent> extents;  // For each record: its head, its payload and its tail.
  for (const std::optional<uint32_t> item : items) {
    const Record record = record_of(part, item);
    const uint64_t tail = record.payload.offset + record.payload.size;
    extents.push_back({record.offset, record.payload.offset - record.offset});
    extents.push_back({record.payload.offset, record.payload.size});
    extents.push_back({tail, record.offset + record.length - tail});
  }
  if (const Status read = read_data(part, file, extents, progress); !read) {
    problems.push_back(read.error());
    return;
  }
  const size_t known = problems.size();
  for (size_t i = 0; i < items.size(); ++i) {
    if (extents[(3 * i) + 1].crc != record_of(part, items[i]).payload.crc) {
      problems.push_back(damaged(part, items[i]));
    }
  }
  uint32_t crc = 0;
  for (const Extent& extent : extents) {
    crc = crc32_join(crc, extent.crc, extent.size);
  }
  if (problems.size() == known && crc != part.files[file].crc) {
    problems.push_back(fail(Code::kCorrupt,
                            "{} fails its checksum between records; only stock DCP reads that",
                            data_path(part, file)));
  }
}

void Snapshot::close() {
  for (std::optional<SharedMemory>& memory : borrowed_) {
    memory.reset();
  }
  if (stager_ && stager_->session() != 0) {
    // Ending the session would return the slots too, but perhaps not before the next save needs
    // one.
    rpc::Request<schema::StagerReturn> request;
    request->setAttempt(step_.save.attempt);
    request->setSequence(step_.save.sequence);
    (void)stager_->call<schema::StagerReturn>(request, Deadline::after(kReturnTime));
  }
  stager_.reset();
  data_files_.clear();
}

// A missing file is damage if the step's manifest is still there. Otherwise the step has been
// pruned or replaced, and the caller should list the directory again.
Error Snapshot::explain_missing(const Error& error) const {
  if (error.code != Code::kNotFound) {
    return error;
  }
  const Result<Manifest> manifest = read_manifest(files_, step_.path);
  if (!manifest && !is_damage(manifest.error())) {
    return manifest.error();
  }
  return manifest && manifest->save.same_save(step_.save)
             ? Error{Code::kCorrupt, error.message}
             : fail(Code::kNotFound, "{} was pruned or replaced while it was being read",
                    step_.path);
}

Result<std::unique_ptr<File>> Snapshot::open_data(const Part& part, uint32_t file) const {
  return with_retries(
      [&] { return files_.open(data_path(part, file), OpenMode::kRead, Caching::kDirect); });
}

Path Snapshot::data_path(const Part& part, uint32_t file) const {
  return step_.path / part_file_name(step_.save, part.rank, part.files[file].suffix);
}

Error Snapshot::damaged(const Part& part, std::optional<uint32_t> item) const {
  return fail(Code::kCorrupt, "{} fails its checksum in {}{}", name_of(part, item),
              source_of(part.rank) != Source::kStorage ? "the stager's copy of " : "",
              data_path(part, record_of(part, item).file));
}

}  // namespace stoker::checkpoint
