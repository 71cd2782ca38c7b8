#include "checkpoint_stager/storage/step_store.h"

#include <algorithm>

#include "checkpoint_stager/storage/posix_store.h"
#include "checkpoint_stager/storage/s3_store.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {

std::shared_ptr<StepStore> StepStore::open(FileSystem& local_files, const DirectoryView& view) {
  if (s3::is_url(view.path)) {
    return std::make_shared<S3Store>(view);
  }
  return std::make_shared<PosixStore>(local_files, view);
}

Path StepStore::control_folder() const { return path() / kControlName; }

void StepStore::discard_part(const Path& folder, const PartName& part) {
  if (part.rank == 0 && part.save.world_size > 1) {
    (void)files().remove(folder / part_file_name(part.save, 0, kPieceMapSuffix));
  }
  const auto path = [&](std::string_view suffix) {
    return folder / part_file_name(part.save, part.rank, suffix);
  };
  const Result<Part> stored = read_index(files(), path(kIndexSuffix));
  (void)files().remove(path(kIndexSuffix));
  (void)files().remove(path(kDataSuffix));
  if (stored && stored->is_split()) {
    for (const DataFile& file : stored->files) {
      (void)files().remove(path(file.suffix));
    }
  }
}

Status StepStore::remove_step(const Step& step) {
  STOKER_ASSIGN(const Manifest manifest, read_manifest(files(), step.path));
  if (!manifest.save.same_save(step.save)) {
    return {};
  }
  STOKER_ASSIGN(const std::vector<std::string> names, files().list(step.path));
  // A user's files may be there too, or a new save of the same step that is under way.
  const auto is_of_this_save = [&](const std::string& name) {
    const std::optional<PartFileName> part = parse_part_file_name(name);
    return part ? part->of(manifest.save) : name == kManifestName || name == kMetadataName;
  };
  if (std::ranges::all_of(names, is_of_this_save) && move_to_trash(step.path)) {
    return files().sync_directory(path());
  }
  STOKER_TRY(files().remove(step.path / kMetadataName));
  STOKER_TRY(files().remove(step.path / kManifestName));
  STOKER_TRY(files().sync_directory(step.path));
  STOKER_TRY(remove_matching(files(), step.path, is_of_this_save));
  return files().remove_if_empty(step.path);
}

}  // namespace stoker::checkpoint
