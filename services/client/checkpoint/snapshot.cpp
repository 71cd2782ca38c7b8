#include "services/client/checkpoint/snapshot.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/peer_part.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"
#include "services/schema/stager.capnp.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kReturnTime = 5s;
constexpr Bytes kMaxMetadataSize = gibibytes(4);
constexpr uint32_t kMostFilesHeld = 64;

Scatter into_string(std::string& text, const Payload& payload) {
  text.resize(payload.size);
  const Box all = Box::whole({static_cast<int64_t>(payload.size)});
  return {all, all, reinterpret_cast<std::byte*>(text.data()), {1}, 1};
}

}  // namespace

Snapshot::Snapshot(FileSystem& files, Step step) : files_(files), step_(std::move(step)) {}

Snapshot::~Snapshot() { close(); }

Result<std::unique_ptr<Snapshot>> Snapshot::open(FileSystem& files, const Step& step,
                                                 const std::optional<Stack>& memory) {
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
  std::vector<Part> parts;
  for (uint32_t rank = 0; rank < step.save.world_size; ++rank) {
    snapshot->borrowed_.emplace_back();
    snapshot->data_files_.emplace_back();
    Result<Part> part = snapshot->borrow(rank);
    if (!part && part.error().code != Code::kCancelled &&
        snapshot->source_of(rank) == Source::kPeer) {
      part = snapshot->open_at_peer(rank);
    }
    if (!part && part.error().code != Code::kCancelled && step.status != StepStatus::kStaged) {
      part = snapshot->open_stored(rank);
    }
    STOKER_ASSIGN(parts.emplace_back(), std::move(part));
    snapshot->source_ = std::min(snapshot->source_, snapshot->source_of(rank));
  }
  Result<Contents> contents = Contents::join(std::move(parts));
  if (!contents) {
    return fail(Code::kCorrupt, "{}: {}", step.path, contents.error().message);
  }
  snapshot->contents_ = std::make_unique<Contents>(*std::move(contents));
  return snapshot;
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
  return part;
}

Result<Part> Snapshot::open_at_peer(uint32_t rank) {
  Result<Part> part = PeerPart(*stager_, step_.save, rank).index();
  if (!part) {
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
  auto file = open_data(rank);
  if (!part || !file) {
    return explain_missing(part ? file.error() : part.error());
  }
  STOKER_ASSIGN(const Bytes size, with_retries([&] { return (*file)->size(); }));
  if (rank < kMostFilesHeld) {
    data_files_[rank] = *std::move(file);
  }
  if (size.count >= part->layout.size) {
    return part;
  }
  std::string lost = "the state's structure";
  uint64_t first_lost = part->layout.size;
  for (size_t i = 0; i < part->items.size(); ++i) {
    const Record& record = part->layout.records[i];
    if (record.offset + record.length > size.count && record.offset < first_lost) {
      first_lost = record.offset;
      lost = fmt::format("'{}'", part->items[i].key);
    }
  }
  return fail(Code::kCorrupt, "{} is truncated: it has {} of its {} bytes, and ends within {}",
              data_path(rank), size.count, part->layout.size, lost);
}

Result<std::string> Snapshot::structure(uint32_t rank) {
  if (rank >= step_.save.world_size) {
    return fail(Code::kInvalidArgument, "{} was saved by {} ranks, so it has no rank {}",
                step_.path, step_.save.world_size, rank);
  }
  std::string text;
  const Payload& payload = contents_->parts()[rank].layout.structure;
  STOKER_TRY(fetch({{rank, payload, "", into_string(text, payload)}}));
  return text;
}

Result<std::vector<std::string>> Snapshot::values(std::span<const std::string> keys,
                                                  uint32_t rank) {
  std::vector<std::string> values(keys.size());
  std::vector<WantedPayload> wants;
  for (size_t i = 0; i < keys.size(); ++i) {
    const std::span<const Contents::Piece> pieces = contents_->find(keys[i], rank);
    if (pieces.empty() || contents_->item(pieces[0]).is_tensor()) {
      return fail(Code::kNotFound, "{} has no value '{}' for rank {}", step_.path, keys[i], rank);
    }
    const Payload& payload = contents_->record(pieces[0]).payload;
    wants.push_back({pieces[0].rank, payload, keys[i], into_string(values[i], payload)});
  }
  STOKER_TRY(fetch(std::move(wants)));
  return values;
}

Status Snapshot::read(std::span<const ReadRequest> requests, uint32_t rank) {
  std::vector<WantedPayload> wants;
  for (const ReadRequest& request : requests) {
    const std::span<const Contents::Piece> pieces = contents_->find(request.key, rank);
    if (pieces.empty() || !contents_->item(pieces[0]).is_tensor()) {
      return fail(Code::kNotFound, "{} has no tensor '{}' for rank {}", step_.path, request.key,
                  rank);
    }
    const Shape& shape = contents_->item(pieces[0]).shape;
    const Box region = request.region.value_or(Box::whole(shape));
    if (!region.lies_within(shape) ||
        (request.strides && request.strides->size() != shape.size())) {
      return fail(Code::kInvalidArgument, "'{}' is {}, which has no region at {} with sizes {}",
                  request.key, to_string(shape), to_string(region.offsets),
                  to_string(region.sizes));
    }
    const Shape strides = request.strides.value_or(dense_strides(region.sizes));
    for (const Contents::Piece piece : pieces) {
      const Item& item = contents_->item(piece);
      if (!Scatter::intersect(item.piece, region)) {
        continue;
      }
      if (request.to == nullptr) {
        return fail(Code::kInvalidArgument, "the destination of '{}' is null", request.key);
      }
      wants.push_back({piece.rank, contents_->record(piece).payload, item.key,
                       Scatter(item.piece, region, request.to, strides, item.dtype->size)});
    }
  }
  std::set<uint32_t> ranks;
  std::ranges::transform(wants, std::inserter(ranks, ranks.end()), &WantedPayload::rank);
  Status fetched = fetch(std::move(wants));
  for (const uint32_t read_from : ranks) {
    source_ = std::max(source_, source_of(read_from));
  }
  return fetched;
}

Status Snapshot::fetch(std::vector<WantedPayload> wants) {
  const auto location = [](const WantedPayload& want) {
    return std::tuple(want.rank, want.payload.offset, want.payload.size);
  };
  std::ranges::stable_sort(wants, {}, location);
  for (auto want = wants.begin(); want != wants.end();) {
    const uint32_t rank = want->rank;
    std::vector<Extent> extents;
    std::vector<const WantedPayload*> firsts;
    for (; want != wants.end() && want->rank == rank; ++want) {
      if (firsts.empty() || location(*firsts.back()) != location(*want)) {
        firsts.push_back(&*want);
        extents.push_back({want->payload.offset, want->payload.size});
      }
      extents.back().destinations.push_back(std::move(want->destination));
    }
    STOKER_TRY(read_part(rank, extents, {}));
    for (size_t i = 0; i < extents.size(); ++i) {
      if (extents[i].crc != firsts[i]->payload.crc) {
        return damaged(rank, firsts[i]->key);
      }
    }
  }
  return {};
}

Status Snapshot::read_part(uint32_t rank, std::span<Extent> extents, const Progress& progress) {
  if (const std::optional<SharedMemory>& memory = borrowed_[rank]) {
    return read_extents(memory->bytes(), extents, progress);
  }
  if (source_of(rank) == Source::kPeer) {
    Status read = read_extents(PeerPart(*stager_, step_.save, rank), extents, progress);
    if (read || read.error().code == Code::kCancelled || step_.status == StepStatus::kStaged) {
      return read;
    }
    step_.at_peer.clear();
  }
  if (const std::shared_ptr<File>& file = data_files_[rank]) {
    return read_extents(*file, data_path(rank), extents, progress);
  }
  const auto file = open_data(rank);
  return file ? read_extents(**file, data_path(rank), extents, progress)
              : explain_missing(file.error());
}

std::vector<Error> Snapshot::verify(const Progress& progress) {
  std::vector<Error> problems;
  for (const Part& part : contents_->parts()) {
    verify_part(part, progress, problems);
  }
  if (step_.status != StepStatus::kCommitted) {
    return problems;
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

void Snapshot::verify_part(const Part& part, const Progress& progress,
                           std::vector<Error>& problems) {
  std::vector<std::pair<Payload, std::string_view>> payloads = {{part.layout.structure, ""}};
  for (size_t i = 0; i < part.items.size(); ++i) {
    if (!part.items[i].alias_of && part.layout.records[i].payload.size != 0) {
      payloads.emplace_back(part.layout.records[i].payload, part.items[i].key);
    }
  }
  std::ranges::sort(payloads, {}, [](const auto& named) { return named.first.offset; });
  std::vector<Extent> extents;  // Each payload, after the framing that leads up to it.
  uint64_t at = 0;
  for (const auto& [payload, key] : payloads) {
    extents.push_back({at, payload.offset - std::min(at, payload.offset)});
    extents.push_back({payload.offset, payload.size});
    at = payload.offset + payload.size;
  }
  if (const Status read = read_part(part.rank, extents, progress); !read) {
    problems.push_back(read.error());
    return;
  }
  const size_t known = problems.size();
  for (size_t i = 0; i < payloads.size(); ++i) {
    if (extents[(2 * i) + 1].crc != payloads[i].first.crc) {
      problems.push_back(damaged(part.rank, payloads[i].second));
    }
  }
  const uint32_t file_crc = std::accumulate(
      extents.begin(), extents.end(), 0U,
      [](uint32_t crc, const Extent& extent) { return crc32_join(crc, extent.crc, extent.size); });
  if (problems.size() == known && file_crc != part.file_crc) {
    problems.push_back(fail(Code::kCorrupt,
                            "{} fails its checksum between records; only stock DCP reads that",
                            data_path(part.rank)));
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
  std::ranges::fill(data_files_, nullptr);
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

Result<std::unique_ptr<File>> Snapshot::open_data(uint32_t rank) const {
  return with_retries(
      [&] { return files_.open(data_path(rank), OpenMode::kRead, Caching::kDirect); });
}

Path Snapshot::data_path(uint32_t rank) const {
  return step_.path / part_file_name(step_.save, rank, kDataSuffix);
}

Error Snapshot::damaged(uint32_t rank, std::string_view key) const {
  return fail(Code::kCorrupt, "{} fails its checksum in {}{}",
              key.empty() ? "the state's structure" : fmt::format("'{}'", key),
              source_of(rank) != Source::kStorage ? "the stager's copy of " : "", data_path(rank));
}

}  // namespace stoker::checkpoint
