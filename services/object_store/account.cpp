#include "services/object_store/account.h"

#include <algorithm>
#include <sstream>

#include "common/text.h"

namespace stoker::s3 {
namespace {

constexpr Bytes kMaxFileSize = mebibytes(1);

using Profile = std::map<std::string, std::string>;

/// Adds to `profile` the keys of a section that it does not have yet. INI libraries read these
/// files otherwise than Amazon's tools do: they cut long names, and misjudge indented lines.
Status read_profile(const Path& file, const std::vector<std::string>& sections, Profile& profile) {
  const Result<std::string> text = read_file(local_file_system(), file, kMaxFileSize);
  if (!text) {
    return text.error().code == Code::kNotFound ? Status() : text.error();
  }
  constexpr std::size_t kNone = std::string::npos;
  std::istringstream lines{std::string(without_byte_order_mark(*text))};
  std::size_t key_indent = kNone;
  bool is_wanted = false;
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    const std::string_view words = trim(line);
    const std::size_t indent = line.find_first_not_of(" \t");
    if (words.empty() || words.find_first_of("#;") == 0 || indent > key_indent) {
      continue;  // Nothing, or the settings of one service.
    }
    const bool is_section = words.starts_with('[');
    const std::size_t end = is_section ? words.rfind(']') : words.find_first_of("=:");
    if (end == kNone) {
      return fail(Code::kInvalidArgument, "{}:{}: expected [PROFILE] or KEY = VALUE", file, number);
    }
    key_indent = is_section ? kNone : indent;
    if (is_section) {
      is_wanted = std::ranges::count(sections, trim(words.substr(1, end - 1))) != 0;
    } else if (is_wanted) {
      profile.emplace(lower_case(trim(words.substr(0, end))), trim(words.substr(end + 1)));
    }
  }
  return {};
}

std::string first_of(const Profile& values, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto found = values.find(name);
        found != values.end() && !trim(found->second).empty()) {
      return std::string(trim(found->second));
    }
  }
  return {};
}

}  // namespace

Environment account_variables() {
  Environment variables;
  if (const auto home = environment_variable("HOME")) {
    variables = {{"AWS_SHARED_CREDENTIALS_FILE", *home + "/.aws/credentials"},
                 {"AWS_CONFIG_FILE", *home + "/.aws/config"}};
  }
  for (auto& [name, value] : current_environment()) {
    if (name.starts_with("AWS_") && !value.empty()) {
      std::error_code unknown;
      const bool is_path = name.ends_with("_FILE") || name == "AWS_CA_BUNDLE";
      variables[name] = is_path ? std::filesystem::absolute(value, unknown).native() : value;
    }
  }
  return variables;
}

Result<Account> find_account(const Environment& variables) {
  const std::string chosen = first_of(variables, {"AWS_PROFILE"});
  const std::string name = chosen.empty() ? "default" : chosen;
  const Path credentials = first_of(variables, {"AWS_SHARED_CREDENTIALS_FILE"});
  const bool has_keys = !first_of(variables, {"AWS_ACCESS_KEY_ID"}).empty();
  Profile values = variables;
  Status read = read_profile(credentials, {name}, values);
  if (read) {
    read =
        read_profile(first_of(variables, {"AWS_CONFIG_FILE"}), {name, "profile " + name}, values);
  }
  // A daemon that was given keys may well be kept out of its home.
  if (!read && (!has_keys || read.error().code != Code::kPermissionDenied)) {
    return read.error();
  }

  Account account{
      .endpoint = first_of(values, {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "endpoint_url"}),
      .region = first_of(values, {"AWS_REGION", "AWS_DEFAULT_REGION", "region"}),
      .key_id = first_of(values, {"AWS_ACCESS_KEY_ID", "aws_access_key_id"}),
      .secret = first_of(values, {has_keys ? "AWS_SECRET_ACCESS_KEY" : "aws_secret_access_key"}),
      .session_token = first_of(values, {has_keys ? "AWS_SESSION_TOKEN" : "aws_session_token"}),
      .ca_bundle = first_of(values, {"AWS_CA_BUNDLE", "ca_bundle"})};
  if (account.key_id.empty() || account.secret.empty()) {
    return fail(Code::kPermissionDenied,
                "there are no credentials for S3; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or put them under [{}] in {}",
                printable(name), credentials.empty() ? "~/.aws/credentials" : credentials);
  }
  if (const std::string endpoint = lower_case(account.endpoint);
      !endpoint.empty() && !endpoint.starts_with("http://") && !endpoint.starts_with("https://")) {
    return fail(Code::kInvalidArgument,
                R"(the S3 endpoint "{}" must start with https:// or http://)",
                printable(account.endpoint));
  }
  while (account.endpoint.ends_with('/')) {
    account.endpoint.pop_back();
  }
  if (account.region.empty()) {
    account.region = "us-east-1";
  }
  return account;
}

}  // namespace stoker::s3
