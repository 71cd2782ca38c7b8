#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stoker::compile {

/// `path` as a word of a makefile rule.
std::string quote_for_make(std::string_view path);

/// A rule as `-MD` writes it. The targets are quoted already, and the first file is the source.
std::string format_depfile(const std::vector<std::string>& targets,
                           const std::vector<std::string>& files, bool phony_targets);

/// The files in one such rule.
std::vector<std::string> parse_depfile(std::string_view rule);

}  // namespace stoker::compile
