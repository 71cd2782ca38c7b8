#include "services/host/config.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cctype>

#include "common/process/subprocess.h"
#include "common/text.h"

namespace stoker::host {
namespace {

constexpr Bytes kMaxFileSize = mebibytes(1);
/// toml++ recurses once for each part of a dotted key, with no limit of its own.
constexpr std::ptrdiff_t kMaxDotsPerLine = 256;

/// A value as the user gave it, and where.
struct Given {
  std::string key;
  std::string text;
  std::string origin;
};

Error unknown(std::string_view origin, std::string_view what, std::string_view name,
              const std::vector<std::string>& known) {
  const auto near = nearest(name, known);
  return fail(Code::kInvalidArgument, R"({}: unknown {} "{}"; {})", origin, what, printable(name),
              near ? fmt::format(R"(did you mean "{}"?)", *near)
                   : fmt::format("there are {}", fmt::join(known, ", ")));
}

std::optional<std::string> text_in(const toml::node& node) {
  switch (node.type()) {
    case toml::node_type::string:
      return node.as_string()->get();
    case toml::node_type::integer:
      return fmt::to_string(node.as_integer()->get());
    case toml::node_type::floating_point:
      return fmt::to_string(node.as_floating_point()->get());
    case toml::node_type::boolean:
      return fmt::to_string(node.as_boolean()->get());
    default:
      return std::nullopt;
  }
}

Result<toml::table> parse_file(const ConfigSources& sources) {
  const auto text = read_file(local_file_system(), sources.file, kMaxFileSize);
  if (!text) {
    const bool optional = text.error().code == Code::kNotFound && !sources.file_required;
    return optional ? Result<toml::table>(toml::table()) : text.error();
  }
  std::ptrdiff_t dots = 0;
  for (const char letter : *text) {
    dots = letter == '\n' ? 0 : dots + (letter == '.' ? 1 : 0);
    if (dots > kMaxDotsPerLine) {
      return fail(Code::kInvalidArgument, "{}: a line has more than {} dots", sources.file,
                  kMaxDotsPerLine);
    }
  }
  try {
    return toml::parse(*text);
  } catch (const toml::parse_error& problem) {
    const bool in_value = problem.description().find("table header") == std::string_view::npos;
    return fail(Code::kInvalidArgument, "{}:{}: {}{}", sources.file, problem.source().begin.line,
                problem.description(),
                in_value ? R"(; a line reads like size_cap = "50 GiB", with the quotes)" : "");
  }
}

Result<std::vector<Given>> read_section(const ConfigSources& sources,
                                        const std::vector<std::string>& keys) {
  STOKER_ASSIGN(const toml::table document, parse_file(sources));
  const auto line_of = [&](const toml::key& key) {
    return fmt::format("{}:{}", sources.file, key.source().begin.line);
  };
  std::vector<std::string> sections;
  std::ranges::transform(kDaemons, std::back_inserter(sections),
                         [](Daemon daemon) { return std::string(name_of(daemon)); });
  std::vector<Given> values;
  for (const auto& [section, contents] : document) {
    if (!contents.is_table()) {
      return fail(Code::kInvalidArgument, R"({}: "{}" must be under one of [{}])", line_of(section),
                  printable(section.str()), fmt::join(sections, "], ["));
    }
    if (std::ranges::find(sections, section.str()) == sections.end()) {
      return unknown(line_of(section), "section", section.str(), sections);
    }
    if (section.str() != name_of(sources.daemon)) {
      continue;
    }
    for (const auto& [key, node] : *contents.as_table()) {
      if (std::ranges::find(keys, key.str()) == keys.end()) {
        return unknown(line_of(key), fmt::format("{} key", section.str()), key.str(), keys);
      }
      std::string origin = fmt::format("{}: {}.{}", line_of(key), section.str(), key.str());
      const auto text = text_in(node);
      if (!text) {
        return fail(Code::kInvalidArgument, "{}: give one string, number or boolean", origin);
      }
      values.push_back({std::string(key.str()), *text, std::move(origin)});
    }
  }
  return values;
}

std::string variable_of(Daemon daemon, std::string_view key) {
  std::string name = fmt::format("STOKER_{}_{}", name_of(daemon), key);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return name;
}

}  // namespace

std::vector<std::string> misspelt_variables(const Settings& settings, Daemon daemon) {
  const std::string prefix = variable_of(daemon, "");
  std::vector<std::string> keys;
  std::ranges::transform(settings.all(), std::back_inserter(keys), &Setting::key);
  std::vector<std::string> warnings;
  for (const auto& [name, value] : current_environment()) {
    const auto near =
        name.starts_with(prefix) ? nearest(name.substr(prefix.size()), keys) : std::nullopt;
    if (near && name != variable_of(daemon, *near)) {
      warnings.push_back(fmt::format("{} is ignored; did you mean {}?", printable(name),
                                     variable_of(daemon, *near)));
    }
  }
  return warnings;
}

Status load_config(const Settings& settings, const ConfigSources& sources) {
  std::vector<std::string> keys;
  std::ranges::transform(settings.all(), std::back_inserter(keys), &Setting::key);
  STOKER_ASSIGN(std::vector<Given> values, read_section(sources, keys));
  for (const std::string& key : keys) {
    const std::string variable = variable_of(sources.daemon, key);
    if (const auto text = environment_variable(variable.c_str())) {
      values.push_back({key, *text, variable});
    }
  }
  for (const auto& [key, text] : sources.flags) {
    values.push_back({key, text, flag_of(key)});
  }

  std::vector<std::function<void()>> changes;
  std::ranges::transform(settings.all(), std::back_inserter(changes), &Setting::reset);
  for (const Given& value : values) {
    const auto index = std::ranges::find(keys, value.key) - keys.begin();
    auto change = settings.all().at(index).parse(value.text);
    if (!change) {
      return within(value.origin, change.error());
    }
    changes.at(index) = *std::move(change);
  }
  for (const auto& change : changes) {
    change();
  }
  return {};
}

std::string print_config(const Settings& settings, Daemon daemon) {
  std::string text = fmt::format("[{}]\n", name_of(daemon));
  for (const Setting& setting : settings.all()) {
    text += fmt::format("# {}\n{} = {}\n", setting.help, setting.key, setting.print());
  }
  return text;
}

std::string flag_of(std::string key) {
  std::ranges::replace(key, '_', '-');
  return "--" + key;
}

}  // namespace stoker::host
