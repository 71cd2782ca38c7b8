#include "services/contracts/checkpoint/steps.h"

#include <algorithm>
#include <array>

#include "services/contracts/checkpoint/contents.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/file_names.h"
#include "services/contracts/checkpoint/read_retry.h"
#include "services/contracts/checkpoint/step_policy.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {
namespace {

using Depth = ListingScope::Depth;
using Names = std::vector<std::string>;

constexpr std::string_view kDamagedSuffix = ".damaged";

bool has(const Names& names, std::string_view name) {
  return std::ranges::binary_search(names, name);
}

bool has_every_part(const Names& names, const SaveInfo& save) {
  for (uint32_t rank = 0; rank < save.world_size; ++rank) {
    if (!has(names, part_file_name(save, rank, kIndexSuffix)) ||
        !has_data_files(names, save, rank)) {
      return false;
    }
  }
  return true;
}

/// Returns a local file's information. An object store is not asked, since it has no links, its
/// dates are not used, and asking would cost requests.
Result<FileInfo> local_info(FileSystem& files, const Path& path) {
  return s3::is_url(path) ? FileInfo() : with_retries([&] { return files.info(path); });
}

/// Whether stock DCP has saved into the folder since Stoker did. It replaces `.metadata` and leaves
/// the manifest and the parts where they were, so the checksum in the manifest tells.
Result<bool> is_overwritten_by_stock(FileSystem& files, const Path& path, const Names& names,
                                     const Manifest& manifest) {
  if (std::ranges::none_of(names, is_stock_data_name) || !has(names, kMetadataName)) {
    return false;
  }
  STOKER_ASSIGN(const std::string metadata,
                with_retries([&] { return read_file(files, path / kMetadataName, gibibytes(4)); }));
  return crc32(metadata) != manifest.metadata_crc;
}

void take_manifest(Step& step, StepStatus status, const Manifest& manifest) {
  step.status = status;
  step.save = manifest.save;
  step.size = {manifest.size};
  step.nans = manifest.nans;
}

/// Gives a step with no manifest the newest save whose parts are all there, if there is one.
/// A job that has lost the directory may still leave parts in it, so a save counts only if it is
/// the owner's, or if its commit had begun.
Status find_whole_save(FileSystem& files, Step& step, const Names& names,
                       const std::string& owner) {
  for (const std::string& name : names) {
    const std::optional<PartFileName> first = parse_part_file_name(name);
    if (!first || first->rank != 0 || first->suffix != kIndexSuffix ||
        !(owner.empty() || first->attempt == owner || has(names, kMetadataName))) {
      continue;
    }
    const Result<Manifest> whole = [&]() -> Result<Manifest> {
      STOKER_ASSIGN(const Part part, read_index(files, step.path / name));
      if (!first->of(part.save) || !has_every_part(names, part.save)) {
        return fail(Code::kNotFound, "a part is missing");
      }
      STOKER_ASSIGN(const Contents contents, Contents::read(files, step.path, part.save));
      return contents.manifest();
    }();
    if (whole && whole->save.saved_at >= step.save.saved_at) {
      take_manifest(step, StepStatus::kWritten, *whole);
      step.problem.reset();
    } else if (!whole && !is_damage(whole.error()) &&
               whole.error().code != Code::kInvalidArgument) {
      return whole.error();
    }
  }
  return {};
}

/// Works out what checkpoint a folder holds, if any. `owner` is the directory's owner. It is absent
/// for a folder that stands alone, where only a manifest makes a checkpoint.
Result<std::optional<Step>> inspect_folder(FileSystem& files, const Path& path,
                                           const std::optional<std::string>& owner) {
  // Read the manifest before listing the folder. Its parts were all stored before it, so a commit
  // in between cannot make them look missing.
  const Result<Manifest> manifest = read_manifest(files, path);
  const Result<Names> listed = with_retries([&] { return files.list(path); });
  if (!listed) {
    const Code code = listed.error().code;
    const bool is_no_folder =
        code == Code::kNotFound || (code == Code::kInvalidArgument && !s3::is_url(path));
    return is_no_folder ? Result<std::optional<Step>>(std::nullopt) : listed.error();
  }
  const Names& names = *listed;
  Step step{.path = path};
  const bool has_parts = std::ranges::any_of(
      names, [](const std::string& name) { return parse_part_file_name(name).has_value(); });
  const bool has_stock_data = std::ranges::any_of(names, is_stock_data_name);
  if (manifest) {
    STOKER_ASSIGN(const bool is_foreign, is_overwritten_by_stock(files, path, names, *manifest));
    take_manifest(step, is_foreign ? StepStatus::kForeign : StepStatus::kCommitted,
                  is_foreign ? Manifest() : *manifest);
    step.is_known_damaged =
        !is_foreign && (!has_every_part(names, step.save) ||
                        has(names, part_file_name(step.save, 0, kDamagedSuffix)));
  } else if (const Code code = manifest.error().code; code != Code::kNotFound) {
    if (code != Code::kCorrupt && code != Code::kUnsupported) {
      return manifest.error();
    }
    step.status = StepStatus::kDamaged;
    step.problem = manifest.error();
  } else if (std::ranges::any_of(names, is_stock_metadata_name) && (has_stock_data || !has_parts)) {
    step.status = StepStatus::kForeign;
  } else if (!has_parts && !has_stock_data) {
    return std::nullopt;
  } else {
    if (has(names, kMetadataName)) {
      step.problem = fail(Code::kCorrupt,
                          "{} has no {}; stock DCP may still read it. Remove it to start afresh",
                          path, kManifestName);
    }
    if (owner) {
      STOKER_TRY(find_whole_save(files, step, names, *owner));
    }
  }
  STOKER_ASSIGN(const FileInfo folder, local_info(files, path));
  step.is_link = folder.is_link;
  return step;
}

/// Like `inspect_folder`, but it trusts a manifest, and looks no further if there is none.
Result<std::optional<Step>> inspect_manifest(FileSystem& files, const Path& path) {
  const Result<Manifest> manifest = read_manifest(files, path);
  if (!manifest) {
    return manifest.error().code == Code::kNotFound ? Result<std::optional<Step>>(std::nullopt)
                                                    : inspect_folder(files, path, std::nullopt);
  }
  Step step{.path = path};
  take_manifest(step, StepStatus::kCommitted, *manifest);
  return step;
}

/// Like `inspect_folder`, but an error that concerns only this step becomes the step's status, so
/// that the rest of the directory can still be listed.
Result<std::optional<Step>> inspect_step(FileSystem& files, const Path& path,
                                         const std::optional<std::string>& owner,
                                         Depth depth = Depth::kIndexes) {
  Result<std::optional<Step>> found =
      depth == Depth::kManifests
          ? inspect_manifest(files, path)
          : inspect_folder(files, path, depth == Depth::kIndexes ? owner : std::nullopt);
  if (!found && found.error().code == Code::kNotFound) {
    return std::nullopt;
  }
  if (!found && found.error().code != Code::kOutage && found.error().code != Code::kCancelled) {
    found = Step{.path = path, .status = StepStatus::kUnreadable, .problem = found.error()};
  }
  // If a user has renamed the folder, the number in its name overrides the one in its manifest.
  if (const auto number = parse_numbered_name(path.filename().native());
      number && found && *found) {
    (*found)->save.step = number->step;
  }
  return found;
}

/// Fills in every step's `modified_at`, if any step is stock DCP's.
Status read_modification_times(FileSystem& files, std::vector<Step>& steps) {
  if (std::ranges::count(steps, StepStatus::kForeign, &Step::status) == 0) {
    return {};
  }
  for (Step& step : steps) {
    const bool is_foreign = step.status == StepStatus::kForeign;
    for (const std::string_view name :
         {is_foreign ? kMetadataName : kManifestName, kFirstRankMetadataName}) {
      if (const Result<FileInfo> info = local_info(files, step.path / name)) {
        step.modified_at = std::max(step.modified_at, info->modified_at);
      } else if (info.error().code != Code::kNotFound && (is_foreign || step.readable())) {
        return info.error();
      }
    }
  }
  return {};
}

/// A folder whose name has a step's number.
struct NumberedFolder {
  std::string name;
  NumberedName number;

  /// Whether it is "step-<n>", which is the only sort of folder that is ever settled.
  [[nodiscard]] bool is_usual() const {
    return number.style == NumberedName::Style::kOwn && name.starts_with("step-");
  }
  friend bool operator<(const NumberedFolder& a, const NumberedFolder& b) {
    return a.name < b.name;
  }
  friend bool operator==(const NumberedFolder& a, const NumberedFolder& b) {
    return a.name == b.name;
  }
};
using NumberedFolders = std::vector<NumberedFolder>;

Result<NumberedFolders> list_folders(FileSystem& files, const Path& directory, StepNames wanted) {
  Result<Names> names = with_retries([&] { return files.list(directory); });
  NumberedFolders folders;
  if (!names) {
    return names.error().code == Code::kNotFound ? Result<NumberedFolders>(folders) : names.error();
  }
  for (std::string& name : *names) {
    const std::optional<NumberedName> number = parse_numbered_name(name);
    if (number && (wanted == StepNames::kAny || number->style == NumberedName::Style::kOwn)) {
      folders.push_back({std::move(name), *number});
    }
  }
  return folders;
}

/// Fills in the listing's settled and omitted steps. The lowest settled step is never omitted: if
/// another program has begun again in the directory, that is the first that it overwrites.
void choose_omitted(const NumberedFolders& folders, const SettledSteps& recorded,
                    const ListingScope::MayOmit& may_omit, Listing& listing) {
  std::vector<int64_t> present;
  for (const NumberedFolder& folder : folders) {
    if (folder.is_usual()) {
      present.push_back(folder.number.step);
    }
  }
  std::ranges::sort(present);
  listing.settled = {recorded.owner, recorded.newest_at};
  std::vector<int64_t>& settled = listing.settled.numbers;
  std::ranges::set_intersection(present, recorded.numbers, std::back_inserter(settled));
  for (size_t i = 1; i < settled.size(); ++i) {
    if (may_omit(settled[i], folders.size() - i - 1)) {
      listing.omitted.push_back(settled[i]);
    }
  }
}

/// Takes the steps whose folders may have changed since they were settled out of the omitted ones.
void include_changed(FileSystem& files, const Path& directory, Listing& listing) {
  std::erase_if(listing.omitted, [&](int64_t step) {
    const Result<FileInfo> folder = local_info(files, directory / step_directory_name(step));
    return !folder || folder->is_link || folder->modified_at > listing.settled.newest_at;
  });
}

/// Whether all that was opened bears out the record of settled steps.
bool agrees_with_settled_steps(const Listing& listing) {
  const SettledSteps& settled = listing.settled;
  const auto contradicts = [&](int64_t number, uint64_t at) {
    return number <= settled.numbers.back() && at > settled.newest_at;
  };
  size_t opened = 0;
  bool has_newer = false;
  for (const Step& step : listing.steps) {
    if (contradicts(step.save.step, step.save.saved_at)) {
      return false;
    }
    if (step.status == StepStatus::kCommitted) {
      has_newer = has_newer || step.save.saved_at > settled.newest_at;
      opened += static_cast<size_t>(std::ranges::binary_search(settled.numbers, step.save.step) &&
                                    step.path.filename() == step_directory_name(step.save.step));
    }
  }
  return has_newer && opened + listing.omitted.size() == settled.numbers.size() &&
         std::ranges::none_of(listing.rewinds, [&](const Rewind& rewind) {
           return contradicts(rewind.step, rewind.at);
         });
}

Result<Listing> list_numbered(FileSystem& files, const Path& directory, StepNames wanted,
                              const ListingScope& scope) {
  STOKER_ASSIGN(const std::string owner, read_owner(files, directory));
  // A running job may prune a step while it is being listed, and the step that replaced it may have
  // been missed. So list again if the directory turns out to have changed in that way.
  for (;;) {
    Listing listing;
    NumberedFolders empty;
    STOKER_ASSIGN(const NumberedFolders folders, list_folders(files, directory, wanted));
    if (scope.may_omit && folders.size() > kRecentSteps) {
      STOKER_ASSIGN(const SettledSteps recorded, read_settled_steps(files, directory, owner));
      choose_omitted(folders, recorded, scope.may_omit, listing);
    }
    if (scope.opens_changed) {
      include_changed(files, directory, listing);
    }
    for (const NumberedFolder& folder : folders) {
      if (folder.is_usual() && std::ranges::binary_search(listing.omitted, folder.number.step)) {
        continue;
      }
      STOKER_ASSIGN(std::optional<Step> step,
                    inspect_step(files, directory / folder.name, owner, scope.depth));
      if (!step) {
        empty.push_back(folder);
      } else if (folder.number.style != NumberedName::Style::kDecorated ||
                 step->status == StepStatus::kForeign) {
        // A step of Stoker's with a name such as "bad-step-5" was put aside on purpose.
        listing.steps.push_back(*std::move(step));
      }
    }
    const bool has_any = folders.empty() || std::ranges::any_of(listing.steps, &Step::readable);
    if (empty.empty() && has_any) {
      return listing;
    }
    STOKER_ASSIGN(const NumberedFolders now, list_folders(files, directory, wanted));
    if (has_any ? std::includes(now.begin(), now.end(), empty.begin(), empty.end())
                : now == folders) {
      return listing;
    }
  }
}

}  // namespace

std::string_view to_string(StepStatus status) {
  constexpr std::array<std::string_view, 7> kNames = {
      "committed", "staged", "written", "incomplete", "damaged", "unreadable", "foreign"};
  return kNames.at(static_cast<size_t>(status));
}

std::string_view status_name(const Step& step) {
  return step.readable() && step.nans.has_diverged ? "diverged" : to_string(step.status);
}

Result<std::optional<Step>> find_stored_step(FileSystem& files, const Path& path) {
  STOKER_ASSIGN(std::optional<Step> step, inspect_step(files, path, std::nullopt));
  if (step && step->status == StepStatus::kUnreadable) {
    return *step->problem;
  }
  return step;
}

Result<Listing> list_directory(FileSystem& files, const Path& directory, StepNames names,
                               const ListingScope& scope) {
  STOKER_ASSIGN(Listing listing, list_numbered(files, directory, names, scope));
  if (names == StepNames::kAny && listing.steps.empty()) {
    STOKER_ASSIGN(std::optional<Step> itself, inspect_step(files, directory, std::string()));
    if (itself) {
      listing.steps.push_back(*std::move(itself));
    }
  }
  STOKER_TRY(read_modification_times(files, listing.steps));
  STOKER_ASSIGN(listing.rewinds, read_rewinds(files, directory));
  if (!listing.settled.numbers.empty() && !agrees_with_settled_steps(listing)) {
    return list_directory(files, directory, names, {scope.depth});
  }
  sort_newest_first(listing);
  return listing;
}

Status remove_matching(FileSystem& files, const Path& folder,
                       const std::function<bool(const std::string&)>& should_remove) {
  STOKER_ASSIGN(const std::vector<std::string> names, files.list(folder));
  for (const std::string& name : names) {
    if (should_remove(name)) {
      STOKER_TRY(files.remove(folder / name));
    }
  }
  return {};
}

void record_damage(FileSystem& files, const Step& step, bool is_damaged) {
  if (step.status == StepStatus::kWritten ||
      (is_damaged && step.status != StepStatus::kCommitted)) {
    // It needs no mark, but may have been settled before it lost its manifest.
    (void)unsettle(files, step.path.parent_path(), step.save.step);
  }
  if (step.status != StepStatus::kCommitted || step.is_link ||
      step.is_known_damaged == is_damaged) {
    return;
  }
  (void)unsettle(files, step.path.parent_path(), step.save.step);
  const Path marker = step.path / part_file_name(step.save, 0, kDamagedSuffix);
  (void)with_retries([&] {
    return is_damaged ? files.replace(marker, {}, Durability::kSynced) : files.remove(marker);
  });
}

}  // namespace stoker::checkpoint
