#include "services/object_store/aws_config.h"

#include <sstream>

#include "common/text.h"

namespace stoker::s3 {
namespace {

constexpr Bytes kMaxFileSize = mebibytes(1);
constexpr std::size_t kLongestOuterKey = 64;
constexpr std::size_t kNone = std::string::npos;

/// The name after "profile" or "services" may be set off by several spaces, and may be quoted.
std::string plain_heading(std::string_view heading) {
  const std::string_view kind = heading.substr(0, heading.find_first_of(" \t"));
  std::string_view name = trim(heading.substr(kind.size()));
  if (name.empty() || (kind != "profile" && kind != "services")) {
    return std::string(heading);
  }
  if (name.size() > 2 && name.find_first_of("\"'") == 0 && name.ends_with(name.front())) {
    name = name.substr(1, name.size() - 2);
  }
  return fmt::format("{} {}", kind, name);
}

}  // namespace

Result<ConfigFile> read_aws_config(const Path& file) {
  const Result<std::string> text = read_file(local_file_system(), file, kMaxFileSize);
  if (!text) {
    return text.error().code == Code::kNotFound ? Result<ConfigFile>(ConfigFile()) : text.error();
  }
  ConfigFile sections;
  ConfigSection before_any_heading;
  ConfigSection* section = &before_any_heading;
  std::string outer_key;
  std::size_t outer_indent = kNone;
  std::istringstream lines{std::string(without_byte_order_mark(*text))};
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    const std::string_view words = trim(line);
    if (words.empty() || words.find_first_of("#;") == 0) {
      continue;
    }
    const std::size_t indent = line.find_first_not_of(" \t");
    const bool is_nested = indent > outer_indent;
    const bool is_heading = !is_nested && words.starts_with('[');
    const std::size_t end = is_heading ? words.rfind(']') : words.find_first_of("=:");
    if (end == kNone && is_nested) {
      continue;  // This line continues the value of the one before.
    }
    if (end == kNone) {
      return fail(Code::kInvalidArgument, "{}:{}: expected [PROFILE] or KEY = VALUE", file, number);
    }
    if (is_heading) {
      section = &sections[plain_heading(trim(words.substr(1, end - 1)))];
      outer_indent = kNone;
      continue;
    }
    const std::string key = lower_case(trim(words.substr(0, end)));
    section->emplace(is_nested ? fmt::format("{}.{}", outer_key, key) : key,
                     trim(words.substr(end + 1)));
    if (!is_nested) {
      // Every nested key repeats the outer one, so a long outer key is cut. No key that Stoker
      // reads is that long.
      outer_key = key.substr(0, kLongestOuterKey);
      outer_indent = indent;
    }
  }
  return sections;
}

}  // namespace stoker::s3
