#pragma once

#include <string>
#include <string_view>
#include <vector>

/// Reads and writes dependency files: the makefile rules in which compilers list the files they
/// read.
namespace stoker::compile {

/// Escapes `path` for use as one word of a rule.
std::string quote_for_make(std::string_view path);

/// Returns a rule as `-MD` writes it. `targets` must be quoted already, and the first of `files` is
/// the source. `phony_targets` adds an empty rule for each header, as `-MP` does.
std::string format_depfile(const std::vector<std::string>& targets,
                           const std::vector<std::string>& files, bool phony_targets);

/// Returns the prerequisites of one rule, unescaped.
std::vector<std::string> parse_depfile(std::string_view rule);

}  // namespace stoker::compile
