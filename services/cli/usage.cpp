#include "services/cli/usage.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <array>

#include "common/text.h"

namespace stoker::cli {
namespace {

/// Shortens CLI11's help, which would list an argument as "FILE TEXT REQUIRED" where "FILE" is
/// enough.
class Formatter final : public CLI::Formatter {
 public:
  Formatter() {
    label("SUBCOMMAND", "COMMAND");
    label("Positionals", "Arguments");
    label("REQUIRED", "(required)");
  }

  /// Adds the command after "--" to the usage of `run` and `trace`. CLI11 never sees that part.
  std::string make_usage(const CLI::App* command, std::string name) const override {
    const std::string_view rest = name == "stoker run"     ? " -- COMMAND..."
                                  : name == "stoker trace" ? " [-- COMMAND...]"
                                                           : "";
    return fmt::format("{}{}\n", trim(CLI::Formatter::make_usage(command, std::move(name))), rest);
  }

  std::string make_option(const CLI::Option* option, bool is_positional) const override {
    std::ostringstream out;
    CLI::detail::format_help(
        out,
        make_option_name(option, is_positional) + (is_positional ? "" : make_option_opts(option)),
        option->get_description(), column_width_);
    return out.str();
  }
};

void set_formatter(CLI::App& root) {
  const auto formatter = std::make_shared<Formatter>();
  std::vector<CLI::App*> commands{&root};
  while (!commands.empty()) {
    CLI::App* const command = commands.back();
    commands.pop_back();
    command->formatter(formatter)->group("Commands");
    std::ranges::copy(command->get_subcommands({}), std::back_inserter(commands));
  }
}

std::vector<std::string> subcommands_of(const CLI::App& command) {
  std::vector<std::string> names;
  for (const CLI::App* subcommand : command.get_subcommands({})) {
    names.push_back(subcommand->get_name());
  }
  return names;
}

std::vector<std::string> flags_of(const CLI::App& command) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) {
      flags.push_back("--" + name);
    }
  }
  return flags;
}

/// Suggests a known word. Synonyms come before near spellings, since "stop" is spelt more like
/// "top" than like "down".
std::optional<std::string> suggestion_for(const std::string& word,
                                          const std::vector<std::string>& known) {
  constexpr auto kSynonyms = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"start", "up"}, {"reload", "up"}, {"stop", "down"}, {"list", "ls"}, {"rm", "clear"}});
  for (const auto& [usual, ours] : kSynonyms) {
    if (word == usual && std::ranges::find(known, ours) != known.end()) {
      return std::string(ours);
    }
  }
  return nearest(word, known);
}

/// Returns advice for a first word that is not a command, but whose meaning is clear.
std::optional<std::string> advice_for(const CLI::App& root, const std::string& word) {
  constexpr auto kAdvice = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"config", "`stoker-cache --print-config` shows a daemon's, and `stoker up` applies edits"},
       {"logs", "they are under hosts/*/log in the home that `stoker status` names"},
       {"restart", "run `stoker down`, and then `stoker up`"},
       {"version", R"(did you mean "--version"?)"}});
  for (const auto& [usual, advice] : kAdvice) {
    if (word == usual) {
      return std::string(advice);
    }
  }
  if (word.ends_with(".py") || word.starts_with("python") || word == "torchrun") {
    return "a job's command goes after `stoker run --`";
  }
  std::vector<std::string> nested;
  for (const CLI::App* group : root.get_subcommands({})) {
    if (std::ranges::count(subcommands_of(*group), word) != 0) {
      nested.push_back(fmt::format(R"("{} {}")", group->get_name(), word));
    }
  }
  return nested.empty() ? std::optional<std::string>()
                        : fmt::format("did you mean {}?", fmt::join(nested, " or "));
}

/// A word that was not understood is the likeliest cause of whatever else CLI11 found missing.
std::string describe(const CLI::App& command, const CLI::ParseError& problem) {
  const std::vector<std::string> extras = command.remaining();
  if (extras.empty()) {
    return problem.what();
  }
  const bool is_flag = extras.front().starts_with('-');
  const std::vector<std::string> known = is_flag ? flags_of(command) : subcommands_of(command);
  const std::string word = extras.front().substr(0, extras.front().find('='));
  const std::string unknown =
      fmt::format(R"(unknown {} "{}")", is_flag ? "option" : "command", printable(word));
  if (const auto advice = advice_for(command, word); advice && command.get_parent() == nullptr) {
    return fmt::format("{}; {}", unknown, *advice);
  }
  if (const auto near = suggestion_for(word, known); near && *near != word) {
    return fmt::format(R"({}; did you mean "{}"?)", unknown, *near);
  }
  return is_flag || known.empty()
             ? problem.what()
             : fmt::format("{}; there are {}", unknown, fmt::join(known, ", "));
}

/// CLI11 takes a number with a leading zero for octal. Every option that is shown as N is decimal.
void read_numbers_as_decimal(CLI::App& command) {
  const auto without_zeros = [](std::string text) {
    while (text.size() > 1 && text[0] == '0' && text[1] >= '0' && text[1] <= '9') {
      text.erase(0, 1);
    }
    return text;
  };
  for (CLI::Option* option : command.get_options()) {
    if (const std::string type = option->get_type_name(); type == "N" || type.starts_with("N:")) {
      option->transform(without_zeros);
    }
  }
  for (CLI::App* inner : command.get_subcommands([](CLI::App*) { return true; })) {
    read_numbers_as_decimal(*inner);
  }
}

}  // namespace

std::optional<int> parse_or_explain(CLI::App& root, int argc, char** argv) {
  set_formatter(root);
  read_numbers_as_decimal(root);
  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  if (!words.empty() && words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  std::ranges::reverse(words);  // CLI11 takes them from the back.
  try {
    root.parse(words);
    return std::nullopt;
  } catch (const CLI::ParseError& problem) {
    if (problem.get_exit_code() == 0) {
      return root.exit(problem);
    }
    const CLI::App* command = &root;
    std::string name = root.get_name();
    while (!command->get_subcommands().empty()) {
      command = command->get_subcommands().front();
      name += " " + command->get_name();
    }
    if (command->remaining().empty() && !subcommands_of(*command).empty()) {
      fmt::print(stderr, "{}", root.help());
    } else {
      fmt::print(stderr, "{}: {}\n{}\n`{} --help` says more.\n", name, describe(*command, problem),
                 command->get_footer(), name);
    }
    return 2;
  }
}

}  // namespace stoker::cli
