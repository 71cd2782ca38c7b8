#include "services/host/settings.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "common/text.h"

namespace stoker::host {
namespace {

template <class T, class Parse, class Print>
Setting bind_setting(std::string&& key, T& value, std::string&& help, const Parse& parse,
                     Print print) {
  return {.key = std::move(key),
          .help = std::move(help),
          .parse = [&value, parse](const std::string& text) -> Result<std::function<void()>> {
            STOKER_ASSIGN(T parsed, parse(text));
            return [&value, parsed] { value = parsed; };
          },
          .reset = [&value, initial = value] { value = initial; },
          .print = [&value, print] { return print(value); }};
}

std::string toml_string(const std::string& text) {
  std::ostringstream out;
  out << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return out.str();
}

/// Prints a value in its rounded form if that reads back as the same value, and otherwise as
/// `exact`.
template <class T, class Parse>
std::string lossless(T value, Parse parse, const std::string& exact) {
  const Result<T> again = parse(to_string(value));
  return toml_string(again && *again == value ? to_string(value) : exact);
}

}  // namespace

void Settings::add(std::string key, bool& value, std::string help) {
  const auto parse = [](const std::string& text) -> Result<bool> {
    const std::string word = lower_case(trim(text));
    if (word == "true" || word == "1" || word == "false" || word == "0") {
      return word == "true" || word == "1";
    }
    return fail(Code::kInvalidArgument, R"("{}" is neither true nor false)", text);
  };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse,
                                   [](bool flag) { return fmt::to_string(flag); }));
}

void Settings::add(std::string key, std::int64_t& value, std::int64_t least, std::int64_t most,
                   std::string help) {
  const auto parse = [least, most](const std::string& text) -> Result<std::int64_t> {
    const std::string_view digits = trim(text);
    std::int64_t number = 0;
    const auto [end, problem] = std::from_chars(digits.begin(), digits.end(), number);
    if (problem != std::errc() || end != digits.end() || number < least || number > most) {
      return fail(Code::kInvalidArgument, R"("{}" is not a whole number from {} to {})", text,
                  least, most);
    }
    return number;
  };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse,
                                   [](std::int64_t number) { return fmt::to_string(number); }));
}

void Settings::add(std::string key, Bytes& value, std::string help) {
  add(std::move(key), value, Bytes{}, std::move(help));
}

void Settings::add(std::string key, Bytes& value, Bytes least, std::string help) {
  const auto parse = [least](const std::string& text) -> Result<Bytes> {
    STOKER_ASSIGN(const Bytes size, parse_bytes(text));
    if (size < least) {
      return fail(Code::kInvalidArgument, R"("{}" is less than {})", text, least);
    }
    return size;
  };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse, [](Bytes size) {
    return lossless(size, parse_bytes, fmt::format("{} B", size.count));
  }));
}

void Settings::add(std::string key, Duration& value, std::string help) {
  add(std::move(key), value, Duration::zero(), Duration::max(), std::move(help));
}

void Settings::add(std::string key, Duration& value, Duration least, Duration most,
                   std::string help) {
  const auto parse = [least, most](const std::string& text) -> Result<Duration> {
    STOKER_ASSIGN(const Duration wait, parse_duration(text));
    if (wait < least || wait > most) {
      return fail(Code::kInvalidArgument, R"("{}" is not from {} to {})", text, to_string(least),
                  to_string(most));
    }
    return wait;
  };
  settings_.push_back(
      bind_setting(std::move(key), value, std::move(help), parse, [](Duration wait) {
        return lossless(wait, parse_duration, fmt::format("{} s", to_seconds(wait)));
      }));
}

void Settings::add(std::string key, std::string& value, std::string help) {
  const auto parse = [](const std::string& text) -> Result<std::string> { return text; };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse, toml_string));
}

void Settings::add(std::string key, std::string& value, std::vector<std::string> choices,
                   std::string help) {
  help += fmt::format(" ({})", fmt::join(choices, ", "));
  const auto parse = [choices =
                          std::move(choices)](const std::string& text) -> Result<std::string> {
    std::string word = lower_case(trim(text));
    if (std::ranges::find(choices, word) == choices.end()) {
      return fail(Code::kInvalidArgument, R"("{}" is not one of {})", text,
                  fmt::join(choices, ", "));
    }
    return word;
  };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse, toml_string));
}

void Settings::add_checked(std::string key, std::string& value, Status (*check)(std::string_view),
                           std::string help) {
  const auto parse = [check](const std::string& text) -> Result<std::string> {
    STOKER_TRY(trim(text).empty() ? Status() : check(trim(text)));
    return std::string(trim(text));
  };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse, toml_string));
}

void Settings::add_address(std::string key, std::string& value, std::string help) {
  const auto parse = [](const std::string& text) -> Result<std::string> {
    const std::string_view address = trim(text);
    const std::size_t colon = address.rfind(':');
    const std::string_view digits = address.substr(colon + 1);
    std::uint16_t port = 0;
    const auto [end, problem] = std::from_chars(digits.begin(), digits.end(), port);
    if (!address.empty() && (colon == std::string_view::npos || colon == 0 ||
                             problem != std::errc() || end != digits.end())) {
      return fail(Code::kInvalidArgument, R"("{}" is not HOST:PORT)", text);
    }
    return std::string(address);
  };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse, toml_string));
}

void Settings::add(std::string key, Path& value, std::string help) {
  const auto parse = [](const std::string& text) -> Result<Path> {
    if (!text.empty() && !Path(text).is_absolute()) {
      return fail(Code::kInvalidArgument, R"("{}" is not an absolute path)", text);
    }
    return Path(text);
  };
  settings_.push_back(bind_setting(std::move(key), value, std::move(help), parse, toml_string));
}

void Settings::mark_start_only(const std::vector<std::string>& keys) {
  for (Setting& setting : settings_) {
    if (std::ranges::find(keys, setting.key) != keys.end()) {
      setting.start_only = true;
      setting.help += "; read only at start";
    }
  }
}

}  // namespace stoker::host
