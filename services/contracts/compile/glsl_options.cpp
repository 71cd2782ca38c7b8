#include "services/contracts/compile/glsl_options.h"

namespace stoker::compile {

Result<GlslOptions> GlslOptions::parse(const std::vector<std::string>& words) {
  GlslOptions options;
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::string word = words[i];
    if ((word == "-I" || word == "-D" || word == "-U") && i + 1 < words.size()) {
      word += words[++i];
    }
    const std::string value = word.size() > 2 ? word.substr(2) : "";
    if (word.starts_with("-I") && !value.empty()) {
      options.include_directories.push_back(value);
      continue;
    }
    if (word.starts_with("-O") && value.size() <= 1) {
      // -O is accepted and ignored, since the Vulkan driver does the optimising.
      continue;
    }
    // A macro must be on one line. A second line could be an `#include` that the cache key misses.
    const bool is_macro = !value.empty() && value.find_first_of("\r\n") == std::string::npos;
    if (word.starts_with("-D") && is_macro) {
      const std::size_t equals = value.find('=');
      options.macro_directives +=
          fmt::format("#define {} {}\n", value.substr(0, equals),
                      equals == std::string::npos ? "1" : value.substr(equals + 1));
    } else if (word.starts_with("-U") && is_macro) {
      options.macro_directives += fmt::format("#undef {}\n", value);
    } else if (word == "--target-env=vulkan1.1" || word == "--target-env=vulkan1.2" ||
               word == "--target-env=vulkan1.3") {
      options.vulkan_minor = word.back() - '0';
    } else {
      return fail(Code::kInvalidArgument,
                  "\"{}\" is not an option for GLSL; those are -I, -D and -U, each on one line, "
                  "and --target-env=vulkan1.1, 1.2 or 1.3",
                  word);
    }
    options.flags.push_back(word);
  }
  return options;
}

}  // namespace stoker::compile
