#include "services/stack/connect.h"

#include <unistd.h>

#include <thread>

#include "common/process/subprocess.h"
#include "common/text.h"
#include "services/rpc/await.h"
#include "services/stack/keys.h"
#include "services/stack/private_daemon.h"

namespace stoker {
namespace {

constexpr Duration kLongestRestart = 10s;

Status await_restart(const rpc::Endpoint& endpoint, Deadline deadline) {
  deadline = std::min(deadline, Deadline::after(kLongestRestart));
  while (!is_listening(endpoint)) {
    // systemd removes the folder when the daemon is stopped for good, and keeps it over a restart.
    if (deadline.expired() || ::access(endpoint.directory.c_str(), F_OK) != 0) {
      return fail(Code::kUnavailable,
                  "this host's stoker-{0} is not running; see `systemctl status 'stoker-{0}*'`",
                  endpoint.name);
    }
    STOKER_TRY(rpc::check_interrupt());
    std::this_thread::sleep_for(20ms);
  }
  return {};
}

}  // namespace

Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon) {
  STOKER_ASSIGN(const Home home, Home::find(stack.home));
  rpc::ChannelOptions options{.endpoint = home.endpoint(daemon)};
  if (home.uses_system(daemon)) {
    // A job does without the cache and the pool, so it does not wait for those.
    if (daemon == Daemon::kStager || daemon == Daemon::kAgent) {
      options.start_daemon = std::bind_front(await_restart, options.endpoint);
    }
  } else if (stack.autostart && environment_variable("STOKER_AUTOSTART") != "0") {
    options.start_daemon =
        std::bind_front(start_private_daemon, home, daemon, stack.programs, Placement::kAnywhere);
    options.retire_outdated = std::bind_front(retire_outdated_daemon, home, daemon, stack.programs);
  }
  return options;
}

Status check_remote_address(std::string_view address) {
  const std::size_t at = address.find('@');
  if (!parse_key(address.substr(0, at)) || at == std::string_view::npos ||
      address.find(':', at) == std::string_view::npos) {
    return fail(Code::kInvalidArgument,
                R"("{}" is not KEY@HOST:PORT; `stoker status` on that host shows its address)",
                printable(address));
  }
  return {};
}

Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon,
                                            std::string_view address) {
  STOKER_ASSIGN(const Home home, Home::find(stack.home));
  address = trim(address);
  STOKER_TRY(check_remote_address(address));
  const std::size_t at = address.find('@');
  const auto key = parse_key(address.substr(0, at));
  STOKER_ASSIGN(rpc::Identity identity, identity_of(home, key_owner(daemon)));
  return rpc::ChannelOptions{
      .endpoint = home.endpoint(daemon),
      .remote = rpc::Remote{std::string(address.substr(at + 1)), *key, std::move(identity)}};
}

}  // namespace stoker
