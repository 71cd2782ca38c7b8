#pragma once

#include <map>
#include <string>

#include "services/client/checkpoint/snapshot.h"

namespace stoker::checkpoint {

struct ExportOptions {
  std::string prefix = {};  ///< Only keys that start with this are written, without it.
  uint32_t rank = 0;        ///< The rank whose per-rank tensors are written.
};

/// The tensors that an export takes from a checkpoint. They point into its snapshot.
struct TensorSelection {
  std::vector<const Item*> tensors;
  /// Tied weights that are left out, each with the name under which its values are written.
  std::map<std::string, std::string> tied = {};
  uint64_t values_left_out = 0;  ///< The format holds nothing but tensors.
};

/// What an export wrote.
struct Exported {
  uint64_t tensors = 0;
  uint64_t values_left_out = 0;
  Bytes size;
};

/// Returns the size of a tensor once its pieces are joined.
Bytes whole_size(const Item& item);

/// Picks the tensors to export. One that is tied to an earlier one is left out if `may_leave_out`
/// says so. Fails if there are none.
Result<TensorSelection> select_tensors(const Contents& contents, const ExportOptions& options,
                                       const std::function<bool(const Item&)>& may_leave_out);

/// Writes tensors, joined and verified, to a new safetensors file, and syncs it. It holds 64 MiB or
/// one tensor in memory at a time, whichever is larger.
Result<Bytes> write_safetensors(Snapshot& snapshot, FileSystem& files, const Path& path,
                                TensorSelection selection, const ExportOptions& options,
                                const Progress& progress);

/// Has `write` make a file or folder under a hidden name, and renames that to `path`. So an export
/// appears whole or not at all.
Status export_through_draft(FileSystem& files, const Path& path,
                            const std::function<Status(const Path& draft)>& write);

/// Exports a checkpoint as one safetensors file.
Result<Exported> export_safetensors(Snapshot& snapshot, FileSystem& files, const Path& path,
                                    const ExportOptions& options, const Progress& progress);

}  // namespace stoker::checkpoint
