#include "services/client/home.h"

#include <sys/stat.h>
#include <sys/utsname.h>

#include "common/subprocess.h"

namespace stoker {
namespace {

Result<Path> default_root() {
  if (const auto home = environment_variable("STOKER_HOME")) {
    return Path(*home);
  }
  if (const auto state = environment_variable("XDG_STATE_HOME")) {
    return Path(*state) / "stoker";
  }
  if (const auto home = environment_variable("HOME")) {
    return Path(*home) / ".local/state/stoker";
  }
  return fail(Code::kInvalidArgument, "there is no home folder; set STOKER_HOME");
}

}  // namespace

std::string_view name_of(Daemon daemon) {
  constexpr std::array<std::string_view, 4> kNames{"cache", "compile", "stager", "agent"};
  return kNames.at(static_cast<std::size_t>(daemon));
}

Result<Home> Home::find(const Path& root) {
  STOKER_ASSIGN(const Path given, root.empty() ? default_root() : root);
  Home home;
  std::error_code problem;
  home.root_ = std::filesystem::absolute(given, problem);
  if (problem) {
    return system_error(problem.value(), fmt::format("cannot find {}", given));
  }
  utsname system{};
  ::uname(&system);
  home.host_ = home.root_ / "hosts" / system.nodename;
  return home;
}

Status Home::create() const {
  STOKER_TRY(local_file_system().make_directories(host_.parent_path()));
  for (const Path& folder : {host_, run_directory(), host_ / "log"}) {
    if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
      return fail_errno("cannot create {}", folder);
    }
  }
  return {};
}

Path Home::log_file(Daemon daemon) const {
  return host_ / "log" / fmt::format("{}.log", name_of(daemon));
}

rpc::Endpoint Home::endpoint(Daemon daemon) const {
  return {run_directory(), std::string(name_of(daemon))};
}

}  // namespace stoker
