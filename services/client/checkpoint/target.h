#pragma once

#include <variant>

#include "common/files/file_system.h"

namespace stoker::checkpoint {

/// The next step of a writer's directory, which is claimed, guarded against overwriting and pruned.
struct StepTarget {};
/// A DCP checkpoint in a folder of its own, which replaces the one that is there.
struct FolderTarget {
  Path path;
};
/// One file, such as a `torch.save` archive, which replaces the one that is there.
struct FileTarget {
  Path path;
};

/// What a save becomes in storage.
using Target = std::variant<StepTarget, FolderTarget, FileTarget>;

/// What messages call a save: "step <n>", or else its path.
inline std::string save_label(int64_t step, const Target& target) {
  if (const auto* folder = std::get_if<FolderTarget>(&target)) {
    return folder->path;
  }
  const auto* file = std::get_if<FileTarget>(&target);
  return file != nullptr ? file->path.native() : fmt::format("step {}", step);
}

}  // namespace stoker::checkpoint
