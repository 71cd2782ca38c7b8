#include "checkpoint_stager/storage/posix_store.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "common/clock.h"
#include "common/parallel.h"
#include "common/random.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kWriteSize = mebibytes(8).count;
constexpr unsigned kWritesInFlight = 4;
constexpr std::string_view kFileDraftSuffix = ".tmp";
constexpr Duration kDraftLifetime = 1h;
constexpr std::string_view kTrashPrefix = "trash-";

/// Returns the name under which a file is written until it is whole. Each author has its own, so
/// that two stagers that write the same part do not share a file.
std::string draft_name(const PartName& part, std::string_view kind) {
  constexpr std::array<std::string_view, 3> kByAuthor = {"draft", "rescue", "finish"};
  return part_file_name(part.save, part.rank,
                        fmt::format("{}-{}", kind, kByAuthor.at(static_cast<size_t>(part.author))));
}

/// Writes straight from the slot, behind the thread that frames it.
Status write_image(File& file, const Image& image, uint64_t padded) {
  const auto write = [&](size_t index, unsigned /*thread*/) {
    const uint64_t offset = index * kWriteSize;
    const uint64_t size = std::min(kWriteSize, padded - offset);
    image.await(offset + size);
    return file.write_at(offset, image.slot().memory.bytes().subspan(offset, size));
  };
  STOKER_TRY(run_parallel((padded + kWriteSize - 1) / kWriteSize,
                          file.direct() ? kWritesInFlight : 1, write));
  return image.framing_outcome();
}

Status write_stream(File& file, PartStream& stream, uint64_t padded) {
  return stream.drain(file.direct() ? kWritesInFlight : 1, [&](uint64_t offset, ByteView cell) {
    return file.write_at(offset, cell.first(std::min(cell.size(), padded - offset)));
  });
}

Status write_slot_runs(File& file, std::span<const ByteView> runs, uint64_t padded) {
  std::vector<std::pair<uint64_t, ByteView>> writes;
  uint64_t offset = 0;
  for (const ByteView& given : runs) {
    // The last run is padded from the slot, which is a whole number of pages.
    const ByteView run(given.data(), &given == &runs.back() ? padded - offset : given.size());
    for (uint64_t done = 0; done < run.size(); done += kWriteSize) {
      writes.emplace_back(offset + done,
                          run.subspan(done, std::min(kWriteSize, run.size() - done)));
    }
    offset += run.size();
  }
  return run_parallel(writes.size(), file.direct() ? kWritesInFlight : 1,
                      [&](size_t index, unsigned /*thread*/) {
                        return file.write_at(writes[index].first, writes[index].second);
                      });
}

/// Gives a file `size` durable bytes. `write` must fill it up to the padded size that it is given.
Status fill_file(File& file, Bytes size, const std::function<Status(uint64_t padded)>& write) {
  const uint64_t unit = file.direct() ? kDirectAlignment : 1;
  const Bytes padded{(size.count + unit - 1) / unit * unit};
  STOKER_TRY(file.reserve(padded));
  // Set the size first, since the file system runs writes that extend a file one at a time.
  STOKER_TRY(file.truncate(padded));
  STOKER_TRY(write(padded.count));
  STOKER_TRY(file.truncate(size));
  return file.sync();
}

Status write_data(File& file, const PartSource& source) {
  const Bytes size = std::visit([](const auto& bytes) { return bytes->size(); }, source);
  return fill_file(file, size, [&](uint64_t padded) {
    const auto* image = std::get_if<std::shared_ptr<const Image>>(&source);
    return image != nullptr
               ? write_image(file, **image, padded)
               : write_stream(file, *std::get<std::shared_ptr<PartStream>>(source), padded);
  });
}

}  // namespace

bool PosixStore::refresh(const DirectoryView& view) {
  files_.set_modes(view.modes);
  return false;
}

Result<std::string> PosixStore::establish_id(const std::string& /*attempt*/) {
  if (files_.is_link(control_folder())) {
    // A link leads to another run's control folder, whose id and leases must not be shared.
    STOKER_TRY(files_.remove_link(control_folder()));
  }
  STOKER_ASSIGN(std::string id, read_directory_id(files_, path()));
  return id.empty() ? create_id() : id;
}

// The control folder is made under another name and then renamed. So it appears with its id or not
// at all, and if several ranks make one at once, only one succeeds.
Result<std::string> PosixStore::create_id() {
  const Path draft = path() / fmt::format("{}-{}", kControlName, random_hex(8));
  const std::string id = random_hex(16);
  // Sync these first, since whoever finds an id assumes that the directory itself is durable.
  STOKER_TRY(files_.sync_ancestors());
  STOKER_TRY(files_.make_directories(draft));
  Status made = files_.replace(draft / kIdName, bytes_of(id + "\n"), Durability::kSynced);
  if (made) {
    made = files_.rename(draft, control_folder());
  }
  (void)files_.remove(draft);
  STOKER_ASSIGN(std::string winner, read_directory_id(files_, path()));
  if (winner.empty()) {
    // Someone has removed or emptied the id, and left its folder.
    if (!made && made.error().code != Code::kAlreadyExists) {
      return made.error();
    }
    STOKER_TRY(
        files_.replace(control_folder() / kIdName, bytes_of(id + "\n"), Durability::kSynced));
    winner = id;
  }
  STOKER_TRY(files_.sync_directory(path()));
  return winner;
}

// This rank's own last part is preferred, since no commit can remove it before this part is
// there. A file of stock DCP's stands in for both of a part's files.
Result<Path> PosixStore::find_earlier_file(const Path& folder, const PartName& part,
                                           std::string_view suffix) {
  // The folder has files of every rank, so it is listed only if it holds an earlier checkpoint.
  const auto is_missing = [&](std::string_view name) {
    const Result<FileInfo> info = files_.info(folder / name);
    return !info && info.error().code == Code::kNotFound;
  };
  if (std::ranges::all_of(std::array{kManifestName, kMetadataName, kFirstRankMetadataName},
                          is_missing)) {
    return Path();
  }
  STOKER_ASSIGN(std::vector<std::string> names, with_retries([&] { return files_.list(folder); }));
  std::erase_if(names, [&](const std::string& name) {
    const std::optional<PartFileName> other = parse_part_file_name(name);
    return other ? !other->suffix.ends_with(suffix) || other->of(part.save)
                 : !is_stock_data_name(name);
  });
  const auto best = std::ranges::max_element(names, {}, [&](const std::string& name) {
    const std::optional<PartFileName> other = parse_part_file_name(name);
    return std::tuple(other && other->rank == part.rank,
                      other && other->attempt == part.save.attempt, other ? other->sequence : 0);
  });
  return best == names.end() ? Path() : folder / *best;
}

Result<std::unique_ptr<File>> PosixStore::create_draft(const Path& path, const Path& earlier,
                                                       Caching caching) {
  // A draft that a killed stager left may be read-only, or may be a second name of an index.
  if (files_.info(path)) {
    STOKER_TRY(files_.remove(path));
  }
  return earlier.empty() ? files_.open(path, OpenMode::kCreate, caching)
                         : files_.create_replacement(path, earlier, caching);
}

Status PosixStore::write_draft(const Path& path, const Path& earlier, std::string_view contents) {
  STOKER_ASSIGN(const auto file, create_draft(path, earlier, Caching::kBuffered));
  STOKER_TRY(file->write_at(0, bytes_of(contents)));
  return file->sync();
}

// If the step's folder is a symbolic link, it is replaced by a real folder. Until the new save
// commits, the link is kept under another name, where a restore still finds it. Stagers on other
// nodes may be doing the same, so this links and unlinks instead of renaming: neither can touch a
// real folder that one of them has just made.
Status PosixStore::make_step_folder(const Path& folder, int64_t step) {
  if (folder != path() && files_.is_link(folder)) {
    Status kept = files_.link(folder, path() / replaced_link_name(step));
    if (!kept && kept.error().code != Code::kAlreadyExists && files_.is_link(folder)) {
      return kept;
    }
    STOKER_TRY(files_.sync_directory(path()));
    STOKER_TRY(files_.remove_link(folder));
  }
  return files_.make_directories(folder);
}

Result<std::unique_ptr<File>> PosixStore::create_data_file(const Path& path, const PartName& part) {
  const auto create = [&]() -> Result<std::unique_ptr<File>> {
    STOKER_TRY(make_step_folder(path.parent_path(), part.save.step));
    STOKER_ASSIGN(const Path earlier, find_earlier_file(path.parent_path(), part, kDataSuffix));
    return create_draft(path, earlier, Caching::kDirect);
  };
  Result<std::unique_ptr<File>> file = create();
  // Another stager may have tidied the folder away while it was still empty.
  return !file && file.error().code == Code::kNotFound ? create() : std::move(file);
}

Status PosixStore::write_index_draft(const Path& folder, const PartName& part,
                                     std::string_view index) {
  STOKER_ASSIGN(const Path earlier, find_earlier_file(folder, part, kIndexSuffix));
  return write_draft(folder / draft_name(part, kIndexSuffix), earlier, index);
}

// A link, unlike a rename, leaves an existing index alone. Where there are no links, no part is
// split, so all who write one write the same bytes.
Status PosixStore::publish_index(const Path& folder, const PartName& part) {
  const Path draft = folder / draft_name(part, kIndexSuffix);
  const Path index = folder / part_file_name(part.save, part.rank, kIndexSuffix);
  const Status linked = files_.link(draft, index);
  if (!linked && linked.error().code != Code::kAlreadyExists && !files_.info(index)) {
    return files_.rename(draft, index);
  }
  (void)files_.remove(draft);
  return {};
}

Status PosixStore::write_part_files(const Path& folder, const PartName& part,
                                    const PartSource& source) {
  const Path data = folder / draft_name(part, kDataSuffix);
  STOKER_ASSIGN(const auto file, create_data_file(data, part));
  STOKER_TRY(write_data(*file, source));
  const auto* image = std::get_if<std::shared_ptr<const Image>>(&source);
  STOKER_ASSIGN(const std::string index,
                image != nullptr ? (*image)->index(part.save, part.rank)
                                 : std::get<std::shared_ptr<PartStream>>(source)->read_index());
  STOKER_TRY(write_index_draft(folder, part, index));
  STOKER_TRY(files_.rename(data, folder / part_file_name(part.save, part.rank, kDataSuffix)));
  // This is last, since another stager may commit the part the moment that this name appears.
  return publish_index(folder, part);
}

Status PosixStore::write_part(const Path& folder, const PartName& part, const PartSource& source) {
  Status written = write_part_files(folder, part, source);
  if (!written) {
    remove_drafts(folder, part);
  }
  return written;
}

Status PosixStore::write_index(const Path& folder, const PartName& part, std::string_view index) {
  Status written = write_index_draft(folder, part, index);
  if (written) {
    written = publish_index(folder, part);
  }
  if (!written) {
    remove_drafts(folder, part);
  }
  return written;
}

Status PosixStore::write_runs(const Path& path, const PartName& part,
                              std::span<const ByteView> runs) {
  Bytes size;
  for (const ByteView run : runs) {
    size += Bytes{run.size()};
  }
  STOKER_ASSIGN(const auto file, create_data_file(path, part));
  return fill_file(*file, size,
                   [&](uint64_t padded) { return write_slot_runs(*file, runs, padded); });
}

// All names of a file have the same owner and permissions, so it is shared only if a new file would
// get those too.
Status PosixStore::share_file(const Path& from, const Path& to, const PartName& part) {
  if (files_.is_link(from.parent_path())) {
    return fail(Code::kUnsupported, "{} is a link to another run's step", from.parent_path());
  }
  STOKER_TRY(create_data_file(to, part));
  STOKER_ASSIGN(const JobDirectory::Access wanted, files_.access_of(to));
  STOKER_TRY(files_.remove(to));
  STOKER_TRY(files_.link(from, to));
  STOKER_ASSIGN(const JobDirectory::Access found, files_.access_of(to));
  if (found != wanted) {
    return fail(Code::kUnsupported, "{} has another owner or other permissions than a new file",
                from);
  }
  // A user may have copied the earlier step here, and not synced it.
  STOKER_ASSIGN(const auto file, files_.open(to, OpenMode::kRead, Caching::kBuffered));
  return file->sync();
}

Status PosixStore::copy_file(const Path& from, const Path& to, const std::string& name,
                             const PartName& by) {
  STOKER_TRY(make_step_folder(to, by.save.step));
  STOKER_TRY(files_.copy_permissions(from, to));
  if (files_.info(to / name) || files_.link(from / name, to / name)) {
    return {};
  }
  // Some file systems have no hard links.
  const Path draft = to / draft_name(by, ".copy");
  Status copied = copy_contents(from / name, draft, to / name);
  (void)files_.remove(draft);
  return copied;
}

Status PosixStore::copy_contents(const Path& from, const Path& draft, const Path& to) {
  STOKER_ASSIGN(const auto source, files_.open(from, OpenMode::kRead, Caching::kBuffered));
  STOKER_ASSIGN(const auto copy, files_.create_replacement(draft, from, Caching::kBuffered));
  std::vector<std::byte> piece(kWriteSize);
  for (uint64_t offset = 0; piece.size() == kWriteSize; offset += kWriteSize) {
    STOKER_ASSIGN(const size_t count, source->read_at(offset, piece));
    piece.resize(count);
    STOKER_TRY(copy->write_at(offset, piece));
  }
  STOKER_TRY(copy->sync());
  return files_.rename(draft, to);
}

void PosixStore::remove_drafts(const Path& folder, const PartName& part) {
  for (const std::string_view kind : {kIndexSuffix, kDataSuffix}) {
    (void)files_.remove(folder / draft_name(part, kind));
  }
  if (folder != path()) {
    (void)files_.remove_if_empty(folder);
  }
}

void PosixStore::discard_part(const Path& folder, const PartName& part) {
  if (!files_.is_link(folder) || folder == path()) {
    StepStore::discard_part(folder, part);
    remove_drafts(folder, part);
  }
}

std::optional<PublishError> PosixStore::publish(const Path& folder, const PartName& by,
                                                const StepDescription& step) {
  const Path metadata_draft = folder / draft_name(by, ".metadata");
  const Path manifest_draft = folder / draft_name(by, ".manifest");
  const Path map_draft = folder / draft_name(by, kPieceMapSuffix);
  const auto prepare = [&]() -> Status {
    STOKER_TRY(write_draft(metadata_draft, folder / kMetadataName, step.metadata));
    STOKER_TRY(write_draft(manifest_draft, folder / kManifestName, encode_manifest(step.manifest)));
    if (!step.piece_map.empty()) {
      STOKER_TRY(write_draft(map_draft, metadata_draft, step.piece_map));
      STOKER_TRY(files_.rename(map_draft, folder / part_file_name(by.save, 0, kPieceMapSuffix)));
    }
    // The parts' names must be durable before the files that refer to them appear.
    return files_.sync_directory(folder);
  };
  const auto rename = [&]() -> Status {
    STOKER_TRY(files_.rename(metadata_draft, folder / kMetadataName));
    STOKER_TRY(files_.sync_directory(folder));
    STOKER_TRY(files_.rename(manifest_draft, folder / kManifestName));
    return sync_commit(folder);
  };
  const Status prepared = prepare();
  const Status renamed = prepared ? rename() : prepared;
  if (renamed) {
    return std::nullopt;
  }
  for (const Path& draft : {metadata_draft, manifest_draft, map_draft}) {
    (void)files_.remove(draft);
  }
  return PublishError{renamed.error(), !prepared};
}

Status PosixStore::sync_commit(const Path& folder) {
  STOKER_TRY(files_.sync_directory(folder));
  // A directory of steps was made durable when it got its id.
  return folder == path() ? files_.sync_ancestors() : files_.sync_directory(path());
}

Status PosixStore::remove_step(const Step& step) {
  if (files_.is_link(step.path)) {
    STOKER_TRY(files_.remove_link(step.path));
    return files_.sync_directory(path());
  }
  // A step that is mounted here lives in some other directory, and the mount cannot be removed.
  return files_.is_mount_point(step.path) ? Status() : StepStore::remove_step(step);
}

bool PosixStore::move_to_trash(const Path& folder) {
  return files_.rename(folder, control_folder() / fmt::format("{}{}", kTrashPrefix, random_hex(8)))
      .ok();
}

Status PosixStore::empty_trash() {
  STOKER_ASSIGN(std::vector<std::string> names, files_.list(control_folder()));
  std::erase_if(names, [](const std::string& name) { return !name.starts_with(kTrashPrefix); });
  if (!names.empty()) {
    // Whoever moved a step here may not have synced. A power cut could then undo the move, and
    // bring the step back with its files missing.
    STOKER_TRY(files_.sync_directory(path()));
  }
  for (const std::string& name : names) {
    STOKER_TRY(files_.remove(control_folder() / name));
  }
  return {};
}

// A draft stays behind if a trainer and its stager are killed together. Another node may be writing
// one at this moment, so only those that have long been untouched are removed.
void PosixStore::remove_abandoned_drafts(const Path& folder) {
  const Duration abandoned_by = SystemClock().wall().time_since_epoch() - kDraftLifetime;
  (void)remove_matching(files_, folder, [&](const std::string& name) {
    const auto part = name.starts_with('.') ? parse_part_file_name(name.substr(1)) : std::nullopt;
    if (!part || part->suffix != kFileDraftSuffix) {
      return false;
    }
    const Result<FileInfo> info = files_.info(folder / name);
    return info && !info->is_directory && Duration(info->modified_at) < abandoned_by;
  });
}

Status PosixStore::write_file(const Path& path, const SaveInfo& save, const PartSource& source) {
  // The draft is named for the save, so that if this stager dies, the next one overwrites it
  // instead of leaving it behind.
  const Path draft = path.parent_path() / ("." + part_file_name(save, 0, kFileDraftSuffix));
  if (save.sequence == 1) {  // A folder may hold very many files, so each job looks only once.
    remove_abandoned_drafts(path.parent_path());
  }
  const Status written = [&]() -> Status {
    STOKER_ASSIGN(const auto file, files_.create_replacement(draft, path, Caching::kDirect));
    STOKER_TRY(write_data(*file, source));
    // A streamed file does not hold up its directory's queue, so if its trainer has died, a restart
    // may have saved a newer one by now.
    const auto* stream = std::get_if<std::shared_ptr<PartStream>>(&source);
    STOKER_TRY(stream != nullptr ? (*stream)->check_connected() : Status());
    return files_.rename(draft, path);
  }();
  if (!written) {
    (void)files_.remove(draft);
    return within(fmt::format("cannot write {}", path), written.error());
  }
  return files_.sync_name(path);
}

}  // namespace stoker::checkpoint
