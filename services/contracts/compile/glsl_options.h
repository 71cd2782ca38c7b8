#pragma once

#include <string>
#include <vector>

#include "common/result.h"

namespace stoker::compile {

/// The options of a build for the target "vulkan".
struct GlslOptions {
  std::vector<std::string> include_directories;
  /// -D and -U as lines of source, in order.
  std::string macro_directives;
  int vulkan_minor = 1;
  /// The options that decide the output, one word each, but for -I.
  std::vector<std::string> flags;

  /// `InvalidArgument` for an option that it does not know.
  static Result<GlslOptions> parse(const std::vector<std::string>& words);
};

}  // namespace stoker::compile
