#include "checkpoint_stager/storage/s3_store.h"

#include "common/digest.h"
#include "common/random.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/object_store/account.h"

namespace stoker::checkpoint {

S3Store::S3Store(const DirectoryView& view)
    : StepStore(view),
      objects_(view.path, view.account.empty() ? s3::account_variables() : view.account) {}

DirectoryView S3Store::view() const {
  return {.path = path(), .identity = identity(), .account = objects_.newest()};
}

Status S3Store::put(const Path& url, std::string_view contents) {
  return objects_.replace(url, bytes_of(contents), Durability::kSynced);
}

// The id is derived from the attempt, so ranks that race to store it all store the same one.
Result<std::string> S3Store::establish_id(const std::string& attempt) {
  STOKER_ASSIGN(std::string id, read_directory_id(objects_, path()));
  if (id.empty()) {
    id = Digest::of(attempt).hex().substr(0, 32);
    STOKER_TRY(put(control_folder() / kIdName, id + "\n"));
  }
  return id;
}

// The probe is a write, since a store that is full or throttled may still serve reads. Each probe
// has a name of its own, since some stores allow only one write a second to an object.
Status S3Store::probe() {
  const Path url = control_folder() / (random_hex(8) + ".probe");
  STOKER_TRY(put(url, ""));
  (void)objects_.remove(url);
  return {};
}

Status S3Store::write_part(const Path& folder, const PartName& part, const PartSource& source) {
  const Path data = folder / part_file_name(part.save, part.rank, kDataSuffix);
  Result<std::string> index = std::string();
  if (const auto* image = std::get_if<std::shared_ptr<const Image>>(&source)) {
    STOKER_TRY((*image)->framing_outcome());
    STOKER_TRY(put(data, text_of((*image)->bytes())));
    index = (*image)->index(part.save, part.rank);
  } else {
    PartStream& stream = *std::get<std::shared_ptr<PartStream>>(source);
    STOKER_TRY(objects_.upload(data, stream.size(), std::bind_front(&PartStream::read, &stream)));
    index = stream.read_index();
  }
  STOKER_TRY(index);
  return write_index(folder, part, *index);
}

Status S3Store::write_index(const Path& folder, const PartName& part, std::string_view index) {
  const Path url = folder / part_file_name(part.save, part.rank, kIndexSuffix);
  Status stored = objects_.put_new(url, bytes_of(index));
  if (stored || stored.error().code == Code::kAlreadyExists) {
    return {};
  }
  // Some stores refuse a write that has a condition.
  return stored.error().code == Code::kOutage ? stored : put(url, index);
}

Status S3Store::write_runs(const Path& path, const PartName& /*part*/,
                           std::span<const ByteView> runs) {
  return objects_.put_joined(path, runs);
}

Status S3Store::share_file(const Path& from, const Path& to, const PartName& /*part*/) {
  return objects_.copy(from, to);
}

Status S3Store::copy_file(const Path& from, const Path& to, const std::string& name,
                          const PartName& /*by*/) {
  if (objects_.open(to / name, OpenMode::kRead, Caching::kBuffered)) {
    return {};
  }
  STOKER_ASSIGN(const auto source, objects_.open(from / name, OpenMode::kRead, Caching::kBuffered));
  STOKER_ASSIGN(const Bytes size, source->size());
  uint64_t offset = 0;
  return objects_.upload(to / name, size, [&](std::span<std::byte> piece) -> Status {
    STOKER_ASSIGN(const size_t count, source->read_at(offset, piece));
    offset += count;
    return count == piece.size() ? Status() : fail(Code::kCorrupt, "{} is cut short", from / name);
  });
}

std::optional<PublishError> S3Store::publish(const Path& folder, const PartName& by,
                                             const StepDescription& step) {
  Status stored = step.piece_map.empty()
                      ? Status()
                      : put(folder / part_file_name(by.save, 0, kPieceMapSuffix), step.piece_map);
  if (stored) {
    stored = put(folder / kMetadataName, step.metadata);
  }
  if (stored) {
    stored = put(folder / kManifestName, encode_manifest(step.manifest));
  }
  return stored ? std::nullopt : std::optional(PublishError{stored.error()});
}

}  // namespace stoker::checkpoint
