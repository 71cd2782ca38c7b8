#include "checkpoint_stager/retention.h"

#include <algorithm>

#include "common/random.h"

namespace stoker::checkpoint {
namespace {

constexpr std::string_view kTrashPrefix = "trash-";

bool is_ours(const std::string& name) {
  return name == kManifestName || name == kMetadataName || parse_part_file_name(name);
}

template <class Predicate>
Status remove_matching(FileSystem& files, const Path& directory, const Predicate& doomed) {
  STOKER_ASSIGN(const std::vector<std::string> names, files.list(directory));
  for (const std::string& name : names) {
    if (doomed(name)) {
      STOKER_TRY(files.remove(directory / name));
    }
  }
  return {};
}

Status withdraw(FileSystem& files, const Step& step) {
  const Path& step_directory = step.path;
  const Path control = step_directory.parent_path() / kControlName;
  STOKER_ASSIGN(const Manifest manifest, read_manifest(files, step_directory));
  if (!manifest.save.same_save(step.save)) {
    return {};  // It has just been saved again.
  }
  STOKER_ASSIGN(const std::vector<std::string> names, files.list(step_directory));
  // A user's files may be there too, or a new save of the same step that is under way.
  const auto is_of_this_save = [&](const std::string& name) {
    const std::optional<PartFileName> part = parse_part_file_name(name);
    return part ? part->of(manifest.save) : is_ours(name);
  };
  if (std::ranges::all_of(names, is_of_this_save) &&
      files.rename(step_directory, control / fmt::format("{}{}", kTrashPrefix, random_hex(8)))) {
    return files.sync_directory(step_directory.parent_path());
  }
  STOKER_TRY(files.remove(step_directory / kMetadataName));
  STOKER_TRY(files.remove(step_directory / kManifestName));
  STOKER_TRY(files.sync_directory(step_directory));
  STOKER_TRY(remove_matching(files, step_directory, is_of_this_save));
  return files.remove_if_empty(step_directory);
}

/// Of `steps`, newest first, the committed ones beyond the policy. Those that a rewind abandoned
/// go before any other.
std::vector<Step> choose_pruned(std::span<const Step> steps, Retention policy) {
  std::vector<Step> ranked;
  std::vector<Step> abandoned;
  for (const Step& step : steps) {
    if (step.status == StepStatus::kCommitted) {
      const bool rewound = !ranked.empty() && step.save.step > ranked.back().save.step;
      (rewound ? abandoned : ranked).push_back(step);
    }
  }
  ranked.insert(ranked.end(), abandoned.begin(), abandoned.end());
  std::vector<Step> pruned;
  for (size_t i = policy.keep; policy.keep != 0 && i < ranked.size(); ++i) {
    if (policy.keep_every == 0 ||
        static_cast<uint64_t>(ranked[i].save.step) % policy.keep_every != 0) {
      pruned.push_back(ranked[i]);
    }
  }
  return pruned;
}

}  // namespace

Status prune(FileSystem& files, const Path& directory, Retention policy) {
  if (policy.keep == 0) {
    return {};
  }
  STOKER_ASSIGN(const std::vector<Step> steps, list_stored_steps(files, directory));
  Status outcome;
  for (const Step& step : choose_pruned(steps, policy)) {
    // What is not found, another stager has pruned.
    if (Status gone = withdraw(files, step); !gone && gone.error().code != Code::kNotFound) {
      outcome = std::move(gone);
    }
  }
  return outcome;
}

Status empty_trash(FileSystem& files, const Path& directory) {
  const Path control = directory / kControlName;
  STOKER_ASSIGN(std::vector<std::string> names, files.list(control));
  std::erase_if(names, [](const std::string& name) { return !name.starts_with(kTrashPrefix); });
  if (!names.empty()) {
    // Whoever moved a step here may not have synced, and a power cut would bring it back gutted.
    STOKER_TRY(files.sync_directory(directory));
  }
  for (const std::string& name : names) {
    STOKER_TRY(files.remove(control / name));
  }
  return {};
}

Status remove_replaced(FileSystem& files, const Path& step_directory, const SaveInfo& committed,
                       const std::optional<SaveInfo>& replaced, bool is_live) {
  return remove_matching(files, step_directory, [&](const std::string& name) {
    const std::optional<PartFileName> part = parse_part_file_name(name);
    if (!part) {
      return is_stock_data_name(name);
    }
    if (part->attempt == committed.attempt) {
      return part->sequence < committed.sequence;
    }
    return is_live || (replaced && part->of(*replaced));
  });
}

Status remove_abandoned(FileSystem& files, const Path& directory, const std::string& attempt) {
  STOKER_ASSIGN(const std::vector<Step> steps, list_stored_steps(files, directory));
  for (const Step& step : steps) {
    if (step.status != StepStatus::kIncomplete) {
      continue;
    }
    // With a `.metadata`, it is whole and lacks only its manifest: stock DCP can still read it.
    if (!files.info(step.path / kMetadataName)) {
      STOKER_TRY(remove_matching(files, step.path, [&](const std::string& name) {
        const std::optional<PartFileName> part = parse_part_file_name(name);
        return part && part->attempt != attempt;
      }));
      STOKER_TRY(files.remove_if_empty(step.path));
    }
  }
  return {};
}

}  // namespace stoker::checkpoint
