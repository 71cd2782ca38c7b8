#include "services/cli/sarif.h"

#include <fmt/core.h>

#include <array>

#include "common/version.h"
#include "services/cli/json.h"

namespace stoker::cli {
namespace {

std::string uri_of(const std::string& path) {
  constexpr std::string_view kPlain =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~/";
  std::string uri = path.starts_with('/') ? "file://" : "";
  for (const char c : path) {
    uri += kPlain.find(c) != std::string_view::npos
               ? std::string(1, c)
               : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return uri;
}

/// SARIF reads braces as placeholders unless they are doubled.
Json message_of(const Diagnostic& diagnostic) {
  std::string text;
  for (const char c : diagnostic.message) {
    text.append(c == '{' || c == '}' ? 2 : 1, c);
  }
  return {{"text", text}};
}

Json location_of(const Diagnostic& diagnostic) {
  Json location = Json::object();
  if (diagnostic.file.empty()) {
    return location;
  }
  Json& place = location["physicalLocation"];
  place["artifactLocation"]["uri"] = uri_of(diagnostic.file);
  if (diagnostic.line != 0) {
    place["region"]["startLine"] = diagnostic.line;
  }
  if (diagnostic.line != 0 && diagnostic.column != 0) {
    place["region"]["startColumn"] = diagnostic.column;
  }
  return location;
}

}  // namespace

const char* name_of(Diagnostic::Severity severity) {
  return std::array{"note", "warning", "error"}.at(static_cast<std::size_t>(severity));
}

std::string format_sarif(const std::vector<Diagnostic>& diagnostics, bool succeeded) {
  Json results = Json::array();
  for (const Diagnostic& diagnostic : diagnostics) {
    Json location = location_of(diagnostic);
    if (diagnostic.severity == Diagnostic::Severity::kNote && !results.empty()) {
      Json& related = results.back()["relatedLocations"];
      location["id"] = related.size();
      location["message"] = message_of(diagnostic);
      related.push_back(location);
      continue;
    }
    Json& result = results.emplace_back();
    result["level"] = name_of(diagnostic.severity);
    result["message"] = message_of(diagnostic);
    if (!diagnostic.option.empty()) {
      result["ruleId"] = diagnostic.option;
    }
    if (!location.empty()) {
      result["locations"].push_back(location);
    }
  }
  Json log{{"version", "2.1.0"}};
  Json& run = log["runs"][0];
  run["tool"]["driver"] = {{"name", "stoker"}, {"version", kVersion}};
  run["invocations"][0]["executionSuccessful"] = succeeded;
  run["columnKind"] = "unicodeCodePoints";
  run["results"] = results;
  return log.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace stoker::cli
