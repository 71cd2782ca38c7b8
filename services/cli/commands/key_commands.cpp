#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "services/cli/commands/commands.h"
#include "services/cli/json.h"
#include "services/stack/keys.h"

namespace stoker::cli {
namespace {

struct KeyOptions {
  std::string key;
  std::string name;
  std::string rights;
  std::string spaces;
  bool as_json = false;
  bool system = false;
  bool stager = false;

  KeyOwner owner() const { return stager ? KeyOwner::kStager : KeyOwner::kStack; }
};

Result<Home> home_of(const KeyOptions& options) {
  if (options.system) {
    ::umask(0027);  // The daemons read these files through their group.
  }
  STOKER_ASSIGN(Home home, Home::find(options.system ? kSystemHome : ""));
  if (!options.system && !options.stager && home.uses_system(Daemon::kCache)) {
    fmt::print(stderr,
               "stoker: these are your own keys, in {}; for this host's daemons, add --system\n",
               home.root());
  }
  if (!options.stager || !home.uses_system(Daemon::kStager)) {
    return home;
  }
  // The stager's unit must have made this folder. If this command made it, it could have the wrong
  // owner or be open to other users.
  const Path folder = identity_file(home, KeyOwner::kStager).parent_path();
  if (::access(folder.c_str(), W_OK) != 0) {
    return fail(Code::kNotFound,
                "there is no {}; run this as the stager's user, once its unit has been started",
                folder);
  }
  return Home::find(kSystemHome);
}

Status edit_and_reload(const Home& home, KeyOwner owner, const std::string& key,
                       const std::optional<rpc::Grant>& grant) {
  STOKER_TRY(edit_allow_list(home, key, grant, owner));
  for (const rpc::Endpoint& reader : home.config_readers()) {
    if (const pid_t pid = reader.holder().value_or(0); pid > 0) {
      ::kill(pid, SIGHUP);
    }
  }
  return {};
}

Result<int> show(const KeyOptions& options) {
  STOKER_ASSIGN(const Home home, home_of(options));
  STOKER_ASSIGN(const rpc::Identity identity, identity_of(home, options.owner()));
  fmt::print("{}\n", identity.public_key);
  return 0;
}

Result<int> allow(const KeyOptions& options) {
  STOKER_ASSIGN(const Home home, home_of(options));
  STOKER_TRY(read_allow_list(home, options.owner()));
  if (options.name.find_first_of("# \t\r\n") != std::string::npos) {
    return fail(Code::kInvalidArgument, "a name cannot hold spaces or #");
  }
  STOKER_ASSIGN(const auto entry, parse_grant(fmt::format("{} {} {} {}", options.key, options.name,
                                                          options.rights, options.spaces)));
  STOKER_TRY(edit_and_reload(home, options.owner(), entry.first, entry.second));
  return 0;
}

Result<int> revoke(const KeyOptions& options) {
  STOKER_ASSIGN(const Home home, home_of(options));
  STOKER_ASSIGN(rpc::AllowList keys, read_allow_list(home, options.owner()));
  std::erase_if(keys, [&](const auto& entry) {
    return entry.first != parse_key(options.key) && entry.second.name != options.key;
  });
  if (keys.empty()) {
    return fail(Code::kNotFound, "{} does not list {}", allow_list_file(home, options.owner()),
                options.key);
  }
  for (const auto& [key, grant] : keys) {
    STOKER_TRY(edit_and_reload(home, options.owner(), key, std::nullopt));
  }
  return 0;
}

Result<int> list_keys(const KeyOptions& options) {
  STOKER_ASSIGN(const Home home, home_of(options));
  STOKER_ASSIGN(const rpc::AllowList keys, read_allow_list(home, options.owner()));
  auto entries = Json::array();
  for (const auto& [key, grant] : keys) {
    if (!options.as_json) {
      fmt::print("{}\n", format_grant(key, grant));
    }
    std::vector<std::string_view> rights(grant.rights.size());
    std::ranges::transform(grant.rights, rights.begin(), [](rpc::Right r) { return name_of(r); });
    entries.push_back({{"key", key}, {"name", grant.name}, {"rights", rights}});
    if (!grant.spaces.empty()) {
      entries.back()["namespaces"] = grant.spaces;
    }
  }
  if (options.as_json) {
    fmt::print("{}\n", entries.dump(2, ' ', false, Json::error_handler_t::replace));
  }
  return 0;
}

}  // namespace

void add_key_commands(Commands& commands) {
  const auto options = std::make_shared<KeyOptions>();
  CLI::App* keys =
      &commands.group("keys", "Say which other hosts may use these daemons", "stoker keys ls");
  commands.add(
      "show", "Print this stack's public key, making one if need be", "stoker keys show",
      [options] { return show(*options); }, keys);

  CLI::App& allowing = commands.add(
      "allow", "Let a key in, or change its rights",
      "stoker keys allow $(ssh node7 stoker keys show) node7 build,write",
      [options] { return allow(*options); }, keys);
  allowing.add_option("KEY", options->key, "What `stoker keys show` prints there")->required();
  allowing.add_option("NAME", options->name, "What to call it")->required();
  allowing.add_option("RIGHTS", options->rights, "Any of read,write,build,run,checkpoints")
      ->required();
  allowing.add_option("NAMESPACES", options->spaces,
                      "Where it may read and write, such as team-a,team-b; by default, everywhere");

  commands
      .add(
          "revoke", "Shut a key out, at once", "stoker keys revoke node7",
          [options] { return revoke(*options); }, keys)
      .add_option("KEY", options->key, "The key, or its name")
      ->required();
  commands
      .add(
          "ls", "List the keys that are let in", "stoker keys ls",
          [options] { return list_keys(*options); }, keys)
      .add_flag("--json", options->as_json, "Report as JSON");
  for (CLI::App* command : keys->get_subcommands({})) {
    command->add_flag("--system", options->system,
                      "The keys of this host's own daemons, in /etc/stoker");
    command->add_flag("--stager", options->stager,
                      "The keys of your stager, which under systemd has its own");
  }
}

}  // namespace stoker::cli
