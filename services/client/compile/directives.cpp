#include "services/client/compile/directives.h"

#include <algorithm>
#include <map>
#include <optional>

#include "common/text.h"

namespace stoker::compile {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\f' || c == '\v'; }
bool is_word(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || is_digit(c) || c == '_' || c == '$';
}

/// Whether the word is `__has_include`, or is named like a macro that wraps it, as FMT_HAS_INCLUDE
/// is.
bool tests_for_header(std::string_view word) {
  return word.ends_with("has_include") || word.ends_with("HAS_INCLUDE") ||
         word.ends_with("has_include_next") || word.ends_with("HAS_INCLUDE_NEXT");
}

/// Does the first two phases of translation: makes every line end a newline, and joins the lines
/// that are continued with a backslash.
std::string join_lines(std::string_view text) {
  text = without_byte_order_mark(text);
  std::string joined;
  joined.reserve(text.size());
  std::size_t line_start = 0;
  for (std::size_t begin = 0; begin < text.size();) {
    std::size_t end = begin;
    while (end < text.size() && text[end] != '\n' && text[end] != '\r') {
      ++end;
    }
    joined.append(text.substr(begin, end - begin));
    begin = end + (text.substr(end).starts_with("\r\n") ? 2 : 1);
    std::size_t last = joined.size();
    while (last > line_start && is_blank(joined[last - 1])) {
      --last;
    }
    if (last > line_start && joined[last - 1] == '\\') {
      joined.resize(last - 1);
    } else {
      joined += '\n';
    }
    line_start = joined.size();
  }
  return joined;
}

class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  Directives run() && {
    while (!rest_.empty()) {
      defining_ = parameter_ = {};
      in_directive_ = false;
      skip_space();
      if (take("#") || take("%:") || take("?\?=")) {
        directive();
      }
      while (!rest_.empty() && !take("\n")) {
        token();
      }
    }
    return std::move(found_);
  }

 private:
  bool take(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) {
      return false;
    }
    rest_.remove_prefix(prefix.size());
    return true;
  }

  std::string_view take_count(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_word() {
    return take_count(std::ranges::find_if_not(rest_, is_word) - rest_.begin());
  }

  /// Skips blanks and comments, but not the end of the line.
  void skip_space() {
    while (!rest_.empty()) {
      if (is_blank(rest_.front())) {
        rest_.remove_prefix(1);
      } else if (take("/*")) {
        take_count(rest_.find("*/"));
        take("*/");
      } else if (take("//")) {
        take_count(rest_.find('\n'));
      } else {
        return;
      }
    }
  }

  std::optional<HeaderName> header_name() {
    skip_space();
    const bool quoted = rest_.starts_with('"');
    if (!quoted && !rest_.starts_with('<')) {
      return std::nullopt;
    }
    const std::size_t end = rest_.find_first_of(quoted ? "\"\n" : ">\n", 1);
    if (end == std::string_view::npos || rest_[end] == '\n') {
      return std::nullopt;
    }
    return HeaderName{std::string(take_count(end + 1).substr(1, end - 1)), quoted};
  }

  void directive() {
    in_directive_ = true;
    skip_space();
    const std::string_view name = take_word();
    skip_space();
    if (name == "include" || name == "include_next" || name == "import") {
      if (auto header = header_name()) {
        found_.headers.push_back(std::move(*header));
      } else {
        computed_include();
      }
    } else if (name == "define") {
      defining_ = take_word();
      if (take("(")) {
        skip_space();
        parameter_ = take("...") ? "__VA_ARGS__" : take_word();
      } else {
        note_thrust_header();
      }
    } else if (name == "pragma" && take_word() == "once") {
      found_.pragma_once = true;
    } else if (name == "embed") {
      found_.uncacheable = "#embed";
    }
  }

  /// Thrust chooses among its back ends by a macro such as `<__THRUST_HOST_SYSTEM_ROOT/sort.h>`,
  /// which it defines and then includes. Knowing that saves running the preprocessor on nearly
  /// every CUDA source. With a back end of its own, a build fails in the pool for lack of a header.
  void note_thrust_header() {
    skip_space();
    if (take("<__THRUST_HOST_SYSTEM_ROOT/") || take("<__THRUST_DEVICE_SYSTEM_ROOT/")) {
      thrust_headers_.emplace(defining_, take_count(rest_.find_first_of(">\n")));
    }
  }

  void computed_include() {
    const auto [first, last] = thrust_headers_.equal_range(take_word());
    found_.computed_include |= first == last;
    for (auto header = first; header != last; ++header) {
      for (const std::string system : {"cpp", "cuda", "omp", "tbb"}) {
        found_.headers.push_back({"thrust/system/" + system + '/' + std::string(header->second)});
      }
    }
  }

  bool line_number_follows() const {
    const std::size_t end = rest_.find_first_of(in_directive_ ? ";\n" : ";{}#");
    return rest_.substr(0, end).find("__LINE__") != std::string_view::npos;
  }

  /// Handles what follows `__has_include`. Unless the header's name can be read from the text, the
  /// file is uncacheable.
  void header_test() {
    skip_space();
    if (!take("(")) {
      if (!defining_.empty() && !tests_for_header(defining_)) {
        found_.uncacheable = "an alias of __has_include";
      }
      return;
    }
    auto header = header_name();
    if (header) {
      // Inside a macro's definition, a quoted name cannot be resolved, since it is relative to
      // whichever file expands the macro. If the macro has parameters, any name might contain one.
      if (defining_.empty() || (!header->quoted && parameter_.empty())) {
        found_.headers.push_back(std::move(*header));
        return;
      }
    } else if (tests_for_header(defining_) && !parameter_.empty() && take_word() == parameter_) {
      skip_space();
      if (take(")")) {
        // This macro only wraps `__has_include`, and its uses are scanned in the same way.
        return;
      }
    }
    found_.uncacheable = "__has_include with a macro";
  }

  /// A string may be inline assembly that makes the assembler read a file.
  void literal(std::string_view text) {
    for (const std::string_view reads_file : {".incbin", ".include "}) {
      if (text.find(reads_file) != std::string_view::npos) {
        found_.uncacheable = reads_file;
      }
    }
  }

  void quoted_literal() {
    const char quote = rest_.front();
    std::size_t end = 1;
    while (end < rest_.size() && rest_[end] != quote && rest_[end] != '\n') {
      end += rest_[end] == '\\' ? 2 : 1;
    }
    literal(take_count(end));
    if (rest_.starts_with(quote)) {
      rest_.remove_prefix(1);
    }
  }

  void raw_literal() {
    constexpr std::size_t kLongestDelimiter = 16;
    const std::size_t open = rest_.substr(0, kLongestDelimiter + 2).find('(');
    if (open == std::string_view::npos) {
      return;
    }
    const std::string close = ")" + std::string(rest_.substr(1, open - 1)) + '"';
    literal(take_count(rest_.find(close)));
    take(close);
  }

  void word() {
    const std::string_view text = take_word();
    if (is_digit(text.front())) {
      // Skip digit separators, as in 1'000, which would otherwise start a character literal.
      while (rest_.size() > 1 && rest_[0] == '\'' && is_word(rest_[1])) {
        rest_.remove_prefix(1);
        take_word();
      }
    } else if (rest_.starts_with('"') &&
               (text == "R" || text == "LR" || text == "uR" || text == "UR" || text == "u8R")) {
      raw_literal();
    } else if (text == "__DATE__" || text == "__TIME__" || text == "__TIMESTAMP__") {
      found_.uncacheable = text;
    } else if ((text == "__FILE__" && !line_number_follows()) || text == "__BASE_FILE__" ||
               text == "__builtin_FILE" || text == "source_location") {
      found_.names_own_path = true;
    } else if (in_directive_ && tests_for_header(text)) {
      header_test();
    }
  }

  void token() {
    const char c = rest_.front();
    if (is_word(c)) {
      word();
    } else if (c == '"' || c == '\'') {
      quoted_literal();
    } else if (c == '/' && (rest_.starts_with("/*") || rest_.starts_with("//"))) {
      skip_space();
    } else {
      rest_.remove_prefix(1);
    }
  }

  std::string_view rest_;
  /// The macro that the current line defines, if any, and its first parameter.
  std::string_view defining_;
  std::string_view parameter_;
  bool in_directive_ = false;
  /// For each such macro, the header's name within a back end's folder.
  std::multimap<std::string_view, std::string_view> thrust_headers_;
  Directives found_;
};

}  // namespace

Directives scan_directives(std::string_view text) { return Scanner(join_lines(text)).run(); }

bool is_cacheable_macro(std::string definition) {
  std::ranges::replace(definition, '=', ' ');
  const Directives found = scan_directives("#define " + definition);
  return found.uncacheable.empty() && found.headers.empty();
}

}  // namespace stoker::compile
