#pragma once

#include <map>
#include <string>

#include "common/files/file_system.h"
#include "services/client/model/description.h"

namespace stoker::model {

/// An ONNX model, as far as can be told without ONNX Runtime.
struct OnnxFile {
  /// The whole file.
  std::string bytes;
  Description description;
  /// The files beside it that hold weights, by name, with how many bytes of each it needs at least.
  std::map<std::string, Bytes> data_files;
};

/// Whether the file is meant to be ONNX, by its name or else by its first byte.
bool is_onnx(const Path& path);

/// Reads and describes a model, and checks that its external weights are there. A damaged one is
/// `Corrupt`, and one with an input or output that is no plain tensor is `Unsupported`. Errors call
/// the model "it", so the caller should prefix them with its name.
Result<OnnxFile> read_onnx(const Path& path);

/// Describes the contents of an ONNX file, and reads nothing else.
Result<OnnxFile> parse_onnx(std::string bytes);

}  // namespace stoker::model
