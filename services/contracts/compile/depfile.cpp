#include "services/contracts/compile/depfile.h"

#include "services/contracts/compile/string_list.h"

namespace stoker::compile {

std::string quote_for_make(std::string_view path) {
  std::string quoted;
  for (const char c : path) {
    if (c == ' ' || c == '\t' || c == '#') {
      quoted += '\\';
    }
    if (c == '$') {
      quoted += '$';
    }
    quoted += c;
  }
  return quoted;
}

std::string format_depfile(const std::vector<std::string>& targets,
                           const std::vector<std::string>& files, bool phony_targets) {
  std::string rule = join(targets, " ") + ":";
  for (const std::string& file : files) {
    rule += " \\\n " + quote_for_make(file);
  }
  rule += '\n';
  for (std::size_t i = 1; phony_targets && i < files.size(); ++i) {
    rule += quote_for_make(files[i]) + ":\n";
  }
  return rule;
}

std::vector<std::string> parse_depfile(std::string_view rule) {
  std::vector<std::string> files(1);
  for (std::size_t i = rule.find(':') + 1; i < rule.size(); ++i) {
    const std::string_view pair = rule.substr(i, 2);
    if (pair == "\\ " || pair == "\\\t" || pair == "\\#" || pair == "$$") {
      files.back() += rule[++i];
    } else if (pair == "\\\n" || rule[i] == ' ' || rule[i] == '\n') {
      files.emplace_back();
    } else {
      files.back() += rule[i];
    }
  }
  std::erase(files, "");
  return files;
}

}  // namespace stoker::compile
