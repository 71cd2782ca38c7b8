#pragma once

#include "services/client/checkpoint/safetensors.h"

namespace stoker::checkpoint {

struct ModelFolderOptions {
  Path like;  ///< A Hugging Face model's folder, whose config and tokenizer files are copied.
  Bytes shard_size = gibibytes(5);  ///< A tensor that is larger gets a file to itself.
};

/// Exports a checkpoint as a folder that `from_pretrained` loads. The folder appears whole or not
/// at all, and `path` must be new or empty.
Result<Exported> export_model_folder(Snapshot& snapshot, FileSystem& files, const Path& path,
                                     const ExportOptions& options, const ModelFolderOptions& folder,
                                     const Progress& progress);

}  // namespace stoker::checkpoint
