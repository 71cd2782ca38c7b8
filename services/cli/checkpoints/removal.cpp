#include "services/cli/checkpoints/removal.h"

#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/settled_steps.h"

namespace stoker::checkpoint {

Status remove_stored_step(FileSystem& files, const Step& step) {
  if (step.is_link) {
    STOKER_TRY(files.remove(step.path));
    return files.sync_directory(step.path.parent_path());
  }
  // What makes it a step goes first, so that a removal which is cut short leaves no damaged one.
  STOKER_TRY(remove_matching(files, step.path, is_stock_metadata_name));
  STOKER_TRY(files.remove(step.path / kManifestName));
  STOKER_TRY(files.sync_directory(step.path));
  STOKER_TRY(remove_matching(files, step.path, [&](const std::string& name) {
    const std::optional<PartFileName> part = parse_part_file_name(name);
    // A job may be saving that step again.
    return part ? !step.readable() || part->of(step.save) : is_stock_data_name(name);
  }));
  STOKER_TRY(files.sync_directory(step.path));
  STOKER_TRY(files.remove_if_empty(step.path));
  // A user's files may keep the folder there, and the record must name only committed steps.
  return unsettle(files, step.path.parent_path(), step.save.step);
}

}  // namespace stoker::checkpoint
