#include "services/object_store/account.h"

#include <algorithm>
#include <array>

#include "common/text.h"
#include "services/object_store/aws_config.h"

namespace stoker::s3 {
namespace {

/// The proxy variables that libcurl reads. Like libcurl, this leaves out HTTP_PROXY, which a CGI
/// server sets from a request's header.
constexpr std::array<std::string_view, 7> kProxyVariables{
    "http_proxy", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"};

std::string first_of(const ConfigSection& values, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto found = values.find(name);
        found != values.end() && !trim(found->second).empty()) {
      return std::string(trim(found->second));
    }
  }
  return {};
}

/// Adds the keys of a section that `values` lacks. False if there is no such section.
bool add_section(const ConfigFile& file, const std::string& heading, ConfigSection& values) {
  const auto section = file.find(heading);
  if (section != file.end()) {
    values.insert(section->second.begin(), section->second.end());
  }
  return section != file.end();
}

Result<bool> is_on(const ConfigSection& values, const char* variable, const char* key) {
  const std::string value = lower_case(first_of(values, {variable, key}));
  if (!value.empty() && value != "true" && value != "false") {
    return fail(Code::kInvalidArgument, R"({}, or {} in the profile, is "{}"; give true or false)",
                variable, key, printable(value));
  }
  return value == "true";
}

/// The store that the variables or the profile name, in the AWS tools' order. Empty for Amazon's.
Result<std::string> find_endpoint(const ConfigSection& values, const ConfigFile& config) {
  STOKER_ASSIGN(const bool is_ignored, is_on(values, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                                             "ignore_configured_endpoint_urls"));
  if (is_ignored) {
    return std::string();
  }
  std::string endpoint = first_of(values, {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  if (const std::string name = first_of(values, {"services"}); endpoint.empty() && !name.empty()) {
    ConfigSection services;
    if (!add_section(config, "services " + name, services)) {
      return fail(Code::kInvalidArgument,
                  "the AWS profile has `services = {0}`, but {1} has no [services {0}]",
                  printable(name), first_of(values, {"AWS_CONFIG_FILE"}));
    }
    if (services.contains("endpoint_url")) {
      return fail(Code::kInvalidArgument,
                  "[services {}] in {} has an endpoint_url for no service; indent it under `s3 =`",
                  printable(name), first_of(values, {"AWS_CONFIG_FILE"}));
    }
    endpoint = first_of(services, {"s3.endpoint_url"});
  }
  if (endpoint.empty()) {
    // The last two are where a plug-in of the AWS command looks, as some stores' guides advise.
    endpoint = first_of(values, {"endpoint_url", "s3.endpoint_url", "s3api.endpoint_url"});
  }
  if (const std::string lower = lower_case(endpoint);
      !lower.empty() && !lower.starts_with("http://") && !lower.starts_with("https://")) {
    return fail(Code::kInvalidArgument,
                R"(the S3 endpoint "{}" must start with https:// or http://)", printable(endpoint));
  }
  while (endpoint.ends_with('/')) {
    endpoint.pop_back();
  }
  return endpoint;
}

Result<std::string> find_amazon_host(const ConfigSection& values, const std::string& region) {
  STOKER_ASSIGN(const bool fips, is_on(values, "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint"));
  STOKER_ASSIGN(const bool dual_stack,
                is_on(values, "AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint"));
  return fmt::format("s3{}{}.{}.amazonaws.com{}", fips ? "-fips" : "",
                     dual_stack ? ".dualstack" : "", region,
                     region.starts_with("cn-") ? ".cn" : "");
}

}  // namespace

Environment account_variables() {
  Environment variables;
  const auto home = environment_variable("HOME");
  if (home) {
    variables = {{"AWS_SHARED_CREDENTIALS_FILE", *home + "/.aws/credentials"},
                 {"AWS_CONFIG_FILE", *home + "/.aws/config"}};
  }
  for (auto& [name, value] : current_environment()) {
    if (value.empty() ||
        (!name.starts_with("AWS_") && std::ranges::count(kProxyVariables, name) == 0)) {
      continue;
    }
    if (name.ends_with("_FILE") || name == "AWS_CA_BUNDLE") {
      std::error_code unknown;
      value = home && value.starts_with("~/") ? *home + value.substr(1) : value;
      value = std::filesystem::absolute(value, unknown).native();
    }
    variables[name] = value;
  }
  return variables;
}

Result<Account> find_account(const Environment& variables) {
  const bool has_keys = !first_of(variables, {"AWS_ACCESS_KEY_ID"}).empty();
  const auto read = [&](const Path& path) -> Result<ConfigFile> {
    Result<ConfigFile> file = read_aws_config(path);
    // A daemon that gets its keys from variables may have no access to its home, and does not need
    // the files.
    if (!file && has_keys && file.error().code == Code::kPermissionDenied) {
      return ConfigFile();
    }
    return file;
  };
  const Path credentials_path = first_of(variables, {"AWS_SHARED_CREDENTIALS_FILE"});
  STOKER_ASSIGN(const ConfigFile credentials, read(credentials_path));
  STOKER_ASSIGN(const ConfigFile config, read(first_of(variables, {"AWS_CONFIG_FILE"})));

  const std::string chosen = first_of(variables, {"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  const std::string name = chosen.empty() ? "default" : chosen;
  ConfigSection values = variables;
  bool has_profile = add_section(credentials, name, values);
  has_profile |= add_section(config, "profile " + name, values);
  has_profile |= add_section(config, name, values);

  Account account{
      .region = first_of(values, {"AWS_REGION", "AWS_DEFAULT_REGION", "region"}),
      .key_id = first_of(values, {"AWS_ACCESS_KEY_ID", "aws_access_key_id"}),
      .secret = first_of(values, {has_keys ? "AWS_SECRET_ACCESS_KEY" : "aws_secret_access_key"}),
      .session_token = first_of(values, {has_keys ? "AWS_SESSION_TOKEN" : "aws_session_token"}),
      .ca_bundle = first_of(values, {"AWS_CA_BUNDLE", "ca_bundle"}),
      .unproxied_hosts = first_of(variables, {"no_proxy", "NO_PROXY"})};
  if (!has_keys && !first_of(values, {"role_arn"}).empty()) {
    // The profile's own keys, if it has any, serve only to take on that role.
    account.key_id = account.secret = account.session_token = "";
  }
  if (account.key_id.empty() != account.secret.empty()) {
    return fail(Code::kPermissionDenied,
                "the credentials for S3 are incomplete; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or put them under [{}] in {}",
                printable(name),
                credentials_path.empty() ? "~/.aws/credentials" : credentials_path);
  }
  if (account.region.empty()) {
    account.region = "us-east-1";
  }
  STOKER_ASSIGN(account.endpoint, find_endpoint(values, config));
  if (account.endpoint.empty()) {
    // The missing profile may be the one that names another store, so do not fall back to Amazon's.
    if (!has_profile && name != "default") {
      return fail(Code::kInvalidArgument,
                  "there is no AWS profile {} in {} or {}; add it, or unset AWS_PROFILE",
                  printable(name), first_of(variables, {"AWS_CONFIG_FILE"}), credentials_path);
    }
    STOKER_ASSIGN(account.amazon_host, find_amazon_host(values, account.region));
  }
  account.proxy =
      lower_case(account.endpoint).starts_with("http://")
          ? first_of(variables, {"http_proxy", "all_proxy", "ALL_PROXY"})
          : first_of(variables, {"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"});
  return account;
}

}  // namespace stoker::s3
