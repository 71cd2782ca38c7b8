#include "services/stack/home.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "common/process/subprocess.h"
#include "services/stack/user.h"

namespace stoker {
namespace {

constexpr const char* kSystemSockets = "/run/stoker";
constexpr const char* kSystemData = "/var/lib/stoker";

/// The system runs a stager for each user, and one of every other daemon.
std::string system_folder_name(Daemon daemon) {
  return daemon == Daemon::kStager ? "stager-" + user_name(::geteuid())
                                   : std::string(name_of(daemon));
}

Path system_directory(Daemon daemon) { return Path(kSystemSockets) / system_folder_name(daemon); }

Status make_folder(const Path& folder, mode_t mode) {
  if (::mkdir(folder.c_str(), mode) != 0 && errno != EEXIST) {
    return fail_errno("cannot create {}", folder);
  }
  return {};
}

}  // namespace

std::string_view name_of(Daemon daemon) {
  constexpr std::array<std::string_view, 4> kNames{"cache", "compile", "stager", "agent"};
  return kNames.at(static_cast<std::size_t>(daemon));
}

Result<Home> Home::find(const Path& root) {
  const Result<Path> usual = default_home_root();
  const Path named = root.empty() ? Path(environment_variable("STOKER_HOME").value_or("")) : root;
  STOKER_ASSIGN(const Path given, named.empty() ? usual : named);
  Home home;
  std::error_code problem;
  home.root_ = std::filesystem::absolute(given, problem);
  if (problem) {
    return system_error(problem.value(), fmt::format("cannot find {}", given));
  }
  utsname system{};
  ::uname(&system);
  home.host_ = home.is_system() ? kSystemData : home.root_ / "hosts" / system.nodename;
  home.is_default_ = usual && *usual == given;
  return home;
}

Status Home::create() const {
  if (is_system()) {
    return fail(Code::kInvalidArgument, "{} is for the system's daemons; unset STOKER_HOME", root_);
  }
  STOKER_TRY(local_file_system().make_directories(host_.parent_path()));
  for (const Path& folder : {host_, host_ / "run", host_ / "log"}) {
    STOKER_TRY(make_folder(folder, 0700));
  }
  return {};
}

Status Home::create_for(Daemon daemon) const {
  if (is_system()) {
    STOKER_TRY(make_folder(kSystemSockets, 0755));
    return make_folder(system_directory(daemon), daemon == Daemon::kStager ? 0700 : 0770);
  }
  if (uses_system(daemon)) {
    return fail(Code::kAlreadyExists,
                "this host's stoker-{} serves the default home from {}; set STOKER_HOME to run "
                "another",
                name_of(daemon), system_directory(daemon));
  }
  return create();
}

bool Home::uses_system(Daemon daemon) const {
  return is_system() || (is_default_ && ::access(kSystemSockets, X_OK) == 0 &&
                         ::access(system_directory(daemon).c_str(), X_OK) == 0);
}

Home Home::without_system() const {
  Home home = *this;
  home.is_default_ = false;
  return home;
}

std::vector<rpc::Endpoint> Home::config_readers() const {
  std::vector<rpc::Endpoint> endpoints;
  if (!is_system()) {
    for (const Daemon daemon : kDaemons) {
      endpoints.push_back({host_ / "run", std::string(name_of(daemon))});
    }
  } else if (const auto folders = local_file_system().list(kSystemSockets)) {
    for (const std::string& folder : *folders) {
      endpoints.push_back({Path(kSystemSockets) / folder, folder.substr(0, folder.find('-'))});
    }
  }
  return endpoints;
}

Path Home::data_directory(Daemon daemon) const {
  return host_ / (is_system() ? system_folder_name(daemon) : std::string(name_of(daemon)));
}

Path Home::log_file(Daemon daemon) const {
  return host_ / "log" / fmt::format("{}.log", name_of(daemon));
}

rpc::Endpoint Home::endpoint(Daemon daemon) const {
  return {uses_system(daemon) ? system_directory(daemon) : host_ / "run",
          std::string(name_of(daemon))};
}

}  // namespace stoker
