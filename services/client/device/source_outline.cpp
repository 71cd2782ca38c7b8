#include "services/client/device/source_outline.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <span>
#include <utility>

#include "common/files/file_system.h"
#include "common/text.h"
#include "services/client/compile/directives.h"

namespace stoker::agent {
namespace {

constexpr std::size_t kMostOutlinedHeaders = 256;
constexpr Bytes kLargestOutlinedHeader = mebibytes(4);

/// Each token is a view of the text: a word, a literal, or one other character.
using Tokens = std::span<const std::string_view>;

bool is_word_character(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return std::isalnum(byte) != 0 || c == '_' || byte >= 0x80;
}

/// Returns the length of `text` up to and including the first `mark` at or after `from`.
std::size_t length_through(std::string_view text, std::string_view mark, std::size_t from) {
  const std::size_t at = text.find(mark, from);
  return at == std::string_view::npos ? text.size() : at + mark.size();
}

/// Returns the length of a literal or a line that ends at `last`, which a backslash can escape.
std::size_t escaped_length(std::string_view text, char last) {
  std::size_t at = 1;
  while (at < text.size() && text[at] != last && text[at] != '\n') {
    at += text[at] != '\\' ? 1 : text.substr(at).starts_with("\\\r\n") ? 3 : 2;
  }
  return std::min(at + (last == '\n' ? 0 : 1), text.size());
}

std::size_t token_length(std::string_view text) {
  if (text.starts_with("/*")) {
    return length_through(text, "*/", 2);
  }
  if (text.starts_with("//") || text.starts_with('#')) {
    return escaped_length(text, '\n');
  }
  if (text.starts_with("R\"")) {
    return length_through(text, fmt::format("){}\"", text.substr(2, text.find('(') - 2)), 2);
  }
  if (text.starts_with('"') || text.starts_with('\'')) {
    return escaped_length(text, text[0]);
  }
  const bool is_number = std::isdigit(static_cast<unsigned char>(text[0])) != 0;
  const auto* const end = std::ranges::find_if_not(
      text, [&](char c) { return is_word_character(c) || (is_number && c == '\''); });
  return std::max<std::size_t>(end - text.begin(), 1);
}

/// Leaves out white space, comments and directives.
std::vector<std::string_view> tokenize(std::string_view text) {
  std::vector<std::string_view> tokens;
  for (text = without_byte_order_mark(text); !text.empty();) {
    const std::string_view token = text.substr(0, token_length(text));
    text.remove_prefix(token.size());
    if (!trim(token).empty() && !token.starts_with('#') && !token.starts_with("//") &&
        !token.starts_with("/*")) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

/// Returns the index of the token that closes the bracket at `open`, or else of the last one.
std::size_t closing_bracket(Tokens tokens, std::size_t open) {
  const std::string_view close = tokens[open] == "(" ? ")" : tokens[open] == "[" ? "]" : "}";
  std::size_t at = open + 1;
  for (int depth = 1; at < tokens.size(); ++at) {
    depth += tokens[at] == tokens[open] ? 1 : tokens[at] == close ? -1 : 0;
    if (depth == 0) {
      break;
    }
  }
  return std::min(at, tokens.size() - 1);
}

bool has_any(Tokens tokens, std::initializer_list<std::string_view> words) {
  return std::ranges::find_first_of(tokens, words) != tokens.end();
}

/// Whether a word that parentheses follow is something like `__attribute__`, and no function.
bool is_specifier(std::string_view word) {
  return word.starts_with("__") ||
         has_any({&word, 1}, {"noexcept", "throw", "decltype", "alignas", "requires"});
}

/// `head` is all that comes before an opening brace. If that begins the body of a function, this
/// returns the index of the parenthesis that opens its parameters, and otherwise 0.
std::size_t find_parameter_list(Tokens head) {
  std::size_t found = 0;
  for (std::size_t at = 1; at < head.size(); ++at) {
    if (head[at] == "=" && !has_any(head, {"template", "operator"})) {
      return 0;
    }
    if (head[at] == "(") {
      const std::size_t open = std::exchange(at, closing_bracket(head, at));
      const std::string_view next = at + 1 < head.size() ? head[at + 1] : "const";
      if (!is_specifier(head[open - 1]) &&
          (next == "const" || !is_word_character(next[0]) || is_specifier(next))) {
        found = open;
      }
    }
  }
  return found;
}

std::vector<std::string> last_words(Tokens list) {
  if (list.empty() || (list.size() == 1 && list[0] == "void")) {
    return {};
  }
  std::vector<std::string> names(1);
  bool in_default = false;
  int angles = 0;
  for (std::size_t at = 0; at < list.size(); ++at) {
    const std::string_view token = list[at];
    if (token == "(" || token == "[" || token == "{") {
      at = closing_bracket(list, at);
    } else if (token == "," && angles == 0) {
      names.emplace_back();
      in_default = false;
    } else if (in_default || token == "=") {
      in_default = true;
    } else if (token == "<" || token == ">") {
      angles += token == "<" ? 1 : -1;
    } else if (!token.starts_with("__")) {
      names.back() = is_word_character(token[0]) ? token : "";
    }
  }
  return names;
}

/// Returns "f" for `template void f<int>(int)` or `template <> void f(int)`, and otherwise nothing.
std::string_view instantiated_function(Tokens head) {
  std::size_t at = std::ranges::find(head, "(") - head.begin();
  if (at < 3 || at == head.size() || head[0] != "template" || (head[1] == "<" && head[2] != ">")) {
    return {};
  }
  for (int angles = 0; --at > 0;) {
    if (head[at] == ">" || head[at] == "<") {
      angles += head[at] == ">" ? 1 : -1;
    } else if (angles == 0) {
      return head[at];
    }
  }
  return {};
}

/// Reads the declarations of one file, keeping track of the blocks that are open around them.
class Outliner {
 public:
  explicit Outliner(std::string_view text) : text_(text), tokens_(tokenize(text)) {}

  std::vector<Declaration> run() && {
    for (std::size_t at = 0; at < tokens_.size(); ++at) {
      if (follows_lone_macro(at)) {
        finish(at - 1, {});
      }
      const Tokens head = Tokens(tokens_).subspan(first_, at - first_);
      if (tokens_[at] == ";") {
        finish(at, {});
      } else if (tokens_[at] == "}") {
        blocks_.resize(std::max<std::size_t>(blocks_.size(), 1) - 1);
        first_ = at + 1;
      } else if (tokens_[at] == "(") {
        at = closing_bracket(tokens_, at);
      } else if (tokens_[at] == "{" && opens_block(head)) {
        blocks_.push_back(head);
        first_ = at + 1;
      } else if (tokens_[at] == "{") {
        at = closing_bracket(tokens_, at);
        if (const std::size_t open = find_parameter_list(head); open != 0) {
          finish(at, describe_function(head, open));
        } else {
          in_type_ |= has_any(head, {"struct", "class", "union", "enum"}) && head.back() != "=";
        }
      }
    }
    return std::move(declarations_);
  }

 private:
  static bool opens_block(Tokens head) {
    return has_any(head, {"namespace"}) || (!head.empty() && head.back().starts_with("\"C"));
  }

  /// Whether the token at `at` starts a line after a macro that needs no semicolon, such as
  /// `DEFINE(float)`. That is taken for a declaration of its own.
  bool follows_lone_macro(std::size_t at) const {
    const Tokens head = Tokens(tokens_).subspan(first_, at - first_);
    const auto is_capital = [](unsigned char c) {
      return c == '_' || std::isupper(c) != 0 || std::isdigit(c) != 0;
    };
    return !head.empty() && std::ranges::all_of(head[0], is_capital) &&
           is_word_character(tokens_[at][0]) &&
           std::string_view(head.back().begin(), tokens_[at].begin()).find('\n') !=
               std::string_view::npos &&
           (head.size() == 1 || (head[1] == "(" && closing_bracket(head, 1) == head.size() - 1));
  }

  Declaration describe_function(Tokens head, std::size_t open) const {
    const Tokens before = head.first(open - 1);
    if (!is_word_character(head[open - 1][0]) || has_any(head, {"operator"}) || before.empty() ||
        before.back() == ":" || before.back() == "~") {
      return {};
    }
    const std::size_t close = std::max(closing_bracket(head, open), open + 1);
    Declaration function{.name = std::string(head[open - 1]),
                         .parameter_names = last_words(head.subspan(open + 1, close - open - 1)),
                         .is_template = has_any(before, {"template"})};
    for (const Tokens block : blocks_) {
      function.in_unnamed_namespace |= block.back() == "namespace";
      for (const std::string_view word : block) {
        if (is_word_character(word[0]) && !has_any({&word, 1}, {"namespace", "inline", "extern"})) {
          function.namespaces.emplace_back(word);
        }
      }
    }
    function.is_optional =
        function.in_unnamed_namespace || has_any(before, {"static", "inline", "constexpr"});
    return function;
  }

  /// Offsets must be asked for in order.
  uint32_t line_at(std::size_t offset) {
    line_ += std::count(text_.data() + counted_, text_.data() + offset, '\n');
    counted_ = offset;
    return line_;
  }

  void finish(std::size_t last, Declaration declaration) {
    declaration.begin = tokens_[first_].data() - text_.data();
    declaration.end = tokens_[last].data() + tokens_[last].size() - text_.data();
    declaration.first_line = line_at(declaration.begin);
    declaration.last_line = line_at(declaration.end);
    const Tokens tokens = Tokens(tokens_).subspan(first_, last + 1 - first_);
    declaration.is_device_code = has_any(tokens, {"__global__", "__device__", "__constant__"});
    const Tokens head(tokens.begin(), std::ranges::find(tokens, "{"));
    for (const std::string_view token : head) {
      if (!declaration.constexpr_at && (token == "constexpr" || token == "consteval")) {
        declaration.constexpr_at = token.data() - text_.data();
      }
    }
    const Tokens type(head.begin(), std::ranges::find(head, "("));
    declaration.may_be_constant =
        declaration.name.empty() && has_any(type, {"const", "typedef", "using"});
    declaration.uses_std_name = head.size() > 2 && head[0] == "using" && head[1] == "std";
    declaration.instance_of = instantiated_function(head);
    declaration.defines_type = std::exchange(in_type_, false);
    declarations_.push_back(std::move(declaration));
    first_ = last + 1;
  }

  const std::string_view text_;
  const std::vector<std::string_view> tokens_;
  /// The first token of the declaration that is being read.
  std::size_t first_ = 0;
  /// The line of the text that the offset `counted_` is on.
  uint32_t line_ = 1;
  std::size_t counted_ = 0;
  /// Whether the declaration that is being read has had the body of a type.
  bool in_type_ = false;
  /// What comes before the brace of each open namespace or `extern "C"` block.
  std::vector<Tokens> blocks_;
  std::vector<Declaration> declarations_;
};

std::vector<Path> include_folders(std::span<const std::string> options) {
  std::vector<Path> folders;
  for (std::size_t i = 0; i < options.size(); ++i) {
    if (options[i].starts_with("-I")) {
      folders.emplace_back(options[i] == "-I" && i + 1 < options.size() ? options[i + 1]
                                                                        : options[i].substr(2));
    }
  }
  return folders;
}

struct SourceFile {
  Path path;
  std::string text;
};

std::optional<SourceFile> find_header(const KernelSource& source, const Path& includer,
                                      const std::string& name) {
  if (const auto held = source.headers.find(name); held != source.headers.end()) {
    return SourceFile{{}, held->second};
  }
  std::vector<Path> folders = include_folders(source.options);
  if (!includer.empty()) {
    folders.insert(folders.begin(), includer.parent_path());
  }
  for (const Path& folder : folders) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(folder / name, ignored)) {
      continue;
    }
    if (auto text = read_file(local_file_system(), folder / name, kLargestOutlinedHeader)) {
      return SourceFile{folder / name, *std::move(text)};
    }
  }
  return std::nullopt;
}

}  // namespace

std::string Declaration::full_name() const {
  return namespaces.empty() ? name : fmt::format("{}::{}", fmt::join(namespaces, "::"), name);
}

std::vector<Declaration> outline(std::string_view text) { return Outliner(text).run(); }

void blank(std::string& text, const Declaration& declaration) {
  const std::string part = text.substr(declaration.begin, declaration.end - declaration.begin);
  for (const std::string_view token : tokenize(part)) {
    const auto start = text.begin() + static_cast<std::ptrdiff_t>(declaration.begin) +
                       (token.data() - part.data());
    std::replace_if(start, start + std::ssize(token), [](char c) { return c != '\n'; }, ' ');
  }
}

std::vector<Declaration> functions_of(const KernelSource& source) {
  std::vector<Declaration> functions;
  std::vector<SourceFile> pending{{source.path, source.text}};
  std::set<std::string> seen;
  while (!pending.empty()) {
    const SourceFile file = std::move(pending.back());
    pending.pop_back();
    std::ranges::copy_if(outline(file.text), std::back_inserter(functions),
                         [](const Declaration& each) { return !each.name.empty(); });
    for (const compile::HeaderName& header : compile::scan_directives(file.text).headers) {
      if (header.quoted && seen.size() < kMostOutlinedHeaders && seen.insert(header.name).second) {
        if (auto found = find_header(source, file.path, header.name)) {
          pending.push_back(*std::move(found));
        }
      }
    }
  }
  return functions;
}

std::vector<std::string> find_parameter_names(const std::vector<Declaration>& functions,
                                              std::string_view kernel_name, std::size_t count) {
  const std::string_view wanted = trim(kernel_name.substr(0, kernel_name.find('<')));
  std::set<std::vector<std::string>> found;
  for (const Declaration& function : functions) {
    if (function.parameter_names.size() == count && function.full_name() == wanted) {
      found.insert(function.parameter_names);
    }
  }
  return found.size() == 1 ? *found.begin() : std::vector<std::string>();
}

}  // namespace stoker::agent
