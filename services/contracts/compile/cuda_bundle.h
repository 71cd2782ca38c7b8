#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "common/result.h"

namespace stoker::compile {

/// A CUDA architecture to compile for, such as "sm_90", "sm_90a" or "compute_80".
struct CudaTarget {
  /// True for "compute_", which gives PTX. False for "sm_", which gives a cubin.
  bool ptx = false;
  /// The compute capability, such as 90 for 9.0.
  int capability = 0;
  /// Code with the suffix 'a' runs on that exact capability only. Code with 'f' also runs on later
  /// ones of the same major version. Zero if there is no suffix.
  char suffix = '\0';

  static std::optional<CudaTarget> parse(std::string_view name);
  /// Whether this target's code runs on a device of that compute capability.
  bool runs_on(int device) const;
};

/// Packs cubins and PTX, given by target name, into one compressed bundle for `select_image`.
/// `toolkit_version` is numbered as CUDA does it: 13000 for 13.0.
Result<std::string> pack_cuda_bundle(int toolkit_version,
                                     const std::map<std::string, std::string>& images);

/// `InvalidArgument` unless `target` is a valid `BuildRequest::target`.
Status check_target(std::string_view target);

}  // namespace stoker::compile
