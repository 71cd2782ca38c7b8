// What operators write.
#include "cache_service/service.h"
#include "checkpoint_stager/stager_service.h"
#include "compile_worker/service.h"
#include "device_agent/agent_service.h"
#include "services/host/config.h"
#include "services/object_store/account.h"
#include "services/object_store/url.h"
#include "services/stack/keys.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

/// Loads it as each daemon would, which reads its sizes, durations, addresses and URLs.
bool config(std::string_view input) {
  const std::array services{cache::make_service(), compile::make_service(),
                            checkpoint::make_stager_service(), agent::make_agent_service()};
  bool accepted = true;
  for (std::size_t i = 0; i < kDaemons.size(); ++i) {
    host::Settings settings;
    std::string listen;
    services.at(i)->declare(settings);
    settings.add_address("listen", listen, "Where to listen");
    const host::ConfigSources sources{.daemon = kDaemons.at(i), .file = scratch() / "stoker.toml"};
    write_file(sources.file, input);
    if (!host::load_config(settings, sources)) {
      accepted = false;
      continue;
    }
    const std::string printed = host::print_config(settings, sources.daemon);
    write_file(sources.file, printed);
    must(host::load_config(settings, sources));
    expect(host::print_config(settings, sources.daemon) == printed, "a printed config reads back");
  }
  return accepted;
}

bool quantity(std::string_view input) {
  const auto size = parse_bytes(input);
  const auto wait = parse_duration(input);
  const Deadline now = Deadline::after(0s);
  expect(!size || size->count <= INT64_MAX, "a size fits 63 bits");
  expect(!wait || (*wait >= 0s && now <= Deadline::after(*wait)), "a duration makes a deadline");
  expect(!size || !to_string(*size).empty(), "a size can be shown");
  return size || wait;
}

bool allowed_keys(std::string_view input) {
  const Home home = must(Home::find(scratch()));
  write_file(allow_list_file(home), input);
  auto keys = read_allow_list(home);
  if (!keys || keys->empty()) {
    return false;
  }
  for (const auto& [key, grant] : *keys) {
    expect(must(parse_grant(format_grant(key, grant))) == std::pair(key, grant),
           "a grant reads back");
  }
  must(edit_allow_list(home, keys->begin()->first, std::nullopt));
  keys->erase(keys->begin());
  expect(must(read_allow_list(home)) == *keys, "a revoked key goes, and no other");
  return true;
}

bool aws_profile(std::string_view input) {
  const Path file = scratch() / "profiles";
  write_file(file, input);
  const auto account =
      s3::find_account({{"AWS_SHARED_CREDENTIALS_FILE", file}, {"AWS_CONFIG_FILE", file}});
  expect(!account || (account->secret.empty() == account->key_id.empty() &&
                      !account->region.empty() && !account->endpoint.ends_with('/')),
         "an account is complete");
  return account.ok();
}

bool s3_url(std::string_view input) {
  const auto url = s3::Url::parse(input);
  if (url) {
    const s3::Url again = must(s3::Url::parse(url->text()));
    expect(again.bucket == url->bucket && again.key == url->key, "a URL reads back");
    expect(("/" + url->key + "/").find("/../") == std::string::npos, "a key does not climb");
  }
  return url.ok();
}

}  // namespace

std::vector<Target> config_targets() {
  return {{"config", config},
          {"quantity", quantity},
          {"allowed-keys", allowed_keys},
          {"aws-profile", aws_profile},
          {"s3-url", s3_url}};
}

}  // namespace stoker::fuzz
