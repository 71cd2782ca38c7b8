#pragma once

#include <string>
#include <vector>

#include "common/result.h"

namespace stoker::compile {

/// The options of a build for the target "vulkan". The client and `stoker-glsl` both parse them.
struct GlslOptions {
  std::vector<std::string> include_directories;
  /// The -D and -U options, in order, as lines of `#define` and `#undef`.
  std::string macro_directives;
  /// The minor version of Vulkan to target, from 1 to 3.
  int vulkan_minor = 1;
  /// The options that affect the output, each as one word, apart from -I.
  std::vector<std::string> flags;

  /// `InvalidArgument` for an option that it does not know.
  static Result<GlslOptions> parse(const std::vector<std::string>& words);
};

}  // namespace stoker::compile
