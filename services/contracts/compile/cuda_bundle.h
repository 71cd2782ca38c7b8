#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "common/result.h"

namespace stoker::compile {

/// "sm_90", "sm_90a", "compute_80" and the like.
struct CudaTarget {
  bool ptx = false;
  int capability = 0;
  /// 'a' runs on that capability alone, and 'f' within its major version.
  char suffix = '\0';

  static std::optional<CudaTarget> parse(std::string_view name);
  bool runs_on(int device) const;
};

/// `images` are by target. `toolkit_version` is as CUDA gives them: 13000 for 13.0.
Result<std::string> pack_bundle(int toolkit_version,
                                const std::map<std::string, std::string>& images);

/// `InvalidArgument` unless it is a `BuildRequest::target`.
Status check_target(std::string_view target);

}  // namespace stoker::compile
