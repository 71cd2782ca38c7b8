#include "services/contracts/checkpoint/file_names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "common/random.h"
#include "common/text.h"
#include "services/object_store/url.h"

namespace stoker::checkpoint {
namespace {

constexpr size_t kAttemptDigits = 16;
constexpr std::string_view kBeforeNansPrefix = "before-nans-";

bool is_hex(std::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// Takes "-<digits>" off the front of `text`.
template <class T>
bool take_number(std::string_view& text, T& number) {
  if (!text.starts_with('-')) {
    return false;
  }
  const auto [end, problem] = std::from_chars(text.begin() + 1, text.end(), number);
  text = {end, text.end()};
  return problem == std::errc();
}

bool is_before_nans_name(std::string_view name, int64_t step) {
  if (!name.starts_with(kBeforeNansPrefix)) {
    return false;
  }
  name.remove_prefix(kBeforeNansPrefix.size());
  const std::string_view attempt = name.substr(0, kAttemptDigits);
  name.remove_prefix(attempt.size());
  uint64_t sequence = 0;
  return is_attempt(attempt) && take_number(name, sequence) &&
         name == "-" + step_directory_name(step);
}

}  // namespace

std::string new_attempt() { return random_hex(kAttemptDigits / 2); }

bool is_attempt(std::string_view text) { return text.size() == kAttemptDigits && is_hex(text); }

std::string step_directory_name(int64_t step) { return fmt::format("step-{}", step); }

std::string replaced_link_name(int64_t step) { return "replaced-" + step_directory_name(step); }

std::string before_nans_name(const SaveInfo& save) {
  return fmt::format("{}{}-{}-{}", kBeforeNansPrefix, save.attempt, save.sequence,
                     step_directory_name(save.step));
}

std::optional<NumberedName> parse_numbered_name(std::string_view name) {
  using enum NumberedName::Style;
  const size_t digits_at = name.find_last_not_of("0123456789") + 1;
  NumberedName parsed;
  if (std::from_chars(name.begin() + digits_at, name.end(), parsed.step).ec != std::errc()) {
    return std::nullopt;
  }
  if (name == step_directory_name(parsed.step) || name == replaced_link_name(parsed.step) ||
      is_before_nans_name(name, parsed.step)) {
    return parsed;
  }
  std::string word = lower_case(name.substr(0, digits_at));
  if (word.size() > 1 && std::string_view("-_=").find(word.back()) != std::string_view::npos) {
    word.pop_back();
  }
  constexpr std::array<std::string_view, 5> kWords = {"step", "global_step", "checkpoint", "ckpt",
                                                      "iter"};
  parsed.style = word.empty() || std::ranges::count(kWords, word) != 0 ? kPlain : kDecorated;
  const bool is_numbered =
      word.empty() || std::ranges::any_of(kWords, [&](auto end) { return word.ends_with(end); });
  return is_numbered ? std::optional(parsed) : std::nullopt;
}

std::string part_file_name(const SaveInfo& save, uint32_t rank, std::string_view suffix) {
  return fmt::format("{}-{}-{}{}", save.attempt, save.sequence, rank, suffix);
}

std::optional<PartFileName> parse_part_file_name(std::string_view name) {
  PartFileName parsed;
  parsed.attempt = name.substr(0, kAttemptDigits);
  name.remove_prefix(parsed.attempt.size());
  if (!is_attempt(parsed.attempt) || !take_number(name, parsed.sequence) ||
      !take_number(name, parsed.rank) || !name.starts_with('.')) {
    return std::nullopt;
  }
  parsed.suffix = name;
  return parsed;
}

std::optional<SplitSuffix> SplitSuffix::parse(std::string_view suffix) {
  if (suffix.size() <= kTokenDigits) {
    return std::nullopt;
  }
  SplitSuffix parsed{std::string(suffix.substr(1, kTokenDigits))};
  std::string_view rest = suffix.substr(1 + kTokenDigits);
  if (!is_hex(parsed.token) || !take_number(rest, parsed.number) || !rest.starts_with("-of")) {
    return std::nullopt;
  }
  rest.remove_prefix(std::string_view("-of").size());
  return take_number(rest, parsed.count) && parsed.text() == suffix ? std::optional(parsed)
                                                                    : std::nullopt;
}

std::string SplitSuffix::text() const {
  return fmt::format(".{}-{}-of-{}{}", token, number, count, kDataSuffix);
}

bool has_data_files(const std::vector<std::string>& names, const SaveInfo& save, uint32_t rank) {
  const std::string part = part_file_name(save, rank, "");
  std::map<std::string, uint32_t> found_by_token;
  for (auto name = std::ranges::lower_bound(names, part + ".");
       name != names.end() && name->starts_with(part + "."); ++name) {
    const std::string_view suffix = std::string_view(*name).substr(part.size());
    const std::optional<SplitSuffix> split = SplitSuffix::parse(suffix);
    if (suffix == kDataSuffix || (split && ++found_by_token[split->token] == split->count)) {
      return true;
    }
  }
  return false;
}

bool is_stock_data_name(std::string_view name) {
  return name.starts_with("__") && name.ends_with(kDataSuffix);
}

bool is_stock_metadata_name(std::string_view name) {
  return name == kMetadataName || (name.starts_with("__") && name.ends_with(kMetadataName));
}

Result<Path> canonical_path(const Path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos) {
    return fail(Code::kInvalidArgument, "a checkpoint's path may not be empty or hold a NUL");
  }
  if (s3::is_url(path)) {
    STOKER_ASSIGN(const s3::Url url, s3::Url::parse(path.native()));
    return Path(url.text());
  }
  std::error_code problem;
  Path resolved = std::filesystem::absolute(path, problem);
  if (!problem) {
    resolved = std::filesystem::weakly_canonical(resolved, problem);
  }
  if (problem) {
    return system_error(problem.value(), fmt::format("cannot resolve {}", path));
  }
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

}  // namespace stoker::checkpoint
