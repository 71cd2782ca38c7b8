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

/// Like `inspect_folder`, but an error that concerns only this step becomes the step's status, so
/// that the rest of the directory can still be listed.
Result<std::optional<Step>> inspect_step(FileSystem& files, const Path& path,
                                         const std::optional<std::string>& owner) {
  Result<std::optional<Step>> found = inspect_folder(files, path, owner);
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
         {is_foreign ? kMetadataName : kManifestName, std::string_view("__0.metadata")}) {
      if (const Result<FileInfo> info = local_info(files, step.path / name)) {
        step.modified_at = std::max(step.modified_at, info->modified_at);
      } else if (info.error().code != Code::kNotFound && (is_foreign || step.readable())) {
        return info.error();
      }
    }
  }
  return {};
}

Result<std::vector<Step>> list_numbered(FileSystem& files, const Path& directory,
                                        StepNames wanted) {
  const auto list = [&]() -> Result<Names> {
    Result<Names> names = with_retries([&] { return files.list(directory); });
    if (names) {
      std::erase_if(*names, [](const std::string& name) { return !parse_numbered_name(name); });
    }
    return names || names.error().code != Code::kNotFound ? std::move(names) : Names();
  };
  STOKER_ASSIGN(const std::string owner, read_owner(files, directory));
  // A running job may prune a step while it is being listed, and the step that replaced it may have
  // been missed. So list again if the directory turns out to have changed in that way.
  for (;;) {
    std::vector<Step> steps;
    Names empty;
    STOKER_ASSIGN(const Names names, list());
    for (const std::string& name : names) {
      using enum NumberedName::Style;
      const NumberedName::Style style = parse_numbered_name(name)->style;
      if (wanted == StepNames::kOwn && style != kOwn) {
        continue;
      }
      STOKER_ASSIGN(std::optional<Step> step, inspect_step(files, directory / name, owner));
      if (!step) {
        empty.push_back(name);
      } else if (style != kDecorated || step->status == StepStatus::kForeign) {
        // A step of Stoker's with a name such as "bad-step-5" was put aside on purpose.
        steps.push_back(*std::move(step));
      }
    }
    const bool has_any = names.empty() || std::ranges::any_of(steps, &Step::readable);
    if (empty.empty() && has_any) {
      return steps;
    }
    STOKER_ASSIGN(const Names now, list());
    if (has_any ? std::ranges::includes(now, empty) : now == names) {
      return steps;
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

Result<Listing> list_directory(FileSystem& files, const Path& directory, StepNames names) {
  Listing listing;
  STOKER_ASSIGN(listing.steps, list_numbered(files, directory, names));
  if (names == StepNames::kAny && listing.steps.empty()) {
    STOKER_ASSIGN(std::optional<Step> itself, inspect_step(files, directory, std::string()));
    if (itself) {
      listing.steps.push_back(*std::move(itself));
    }
  }
  STOKER_TRY(read_modification_times(files, listing.steps));
  STOKER_ASSIGN(listing.rewinds, read_rewinds(files, directory));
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
  if (step.status != StepStatus::kCommitted || step.is_link ||
      step.is_known_damaged == is_damaged) {
    return;
  }
  const Path marker = step.path / part_file_name(step.save, 0, kDamagedSuffix);
  (void)with_retries([&] {
    return is_damaged ? files.replace(marker, {}, Durability::kSynced) : files.remove(marker);
  });
}

}  // namespace stoker::checkpoint
