#include "services/client/connect.h"

#include "common/subprocess.h"
#include "services/client/private_daemon.h"

namespace stoker {

Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon) {
  STOKER_ASSIGN(const Home home, Home::find(stack.home));
  rpc::ChannelOptions options{.endpoint = home.endpoint(daemon)};
  if (stack.autostart && environment_variable("STOKER_AUTOSTART") != "0") {
    options.start_daemon = std::bind_front(start_private_daemon, home, daemon, stack.programs);
  }
  return options;
}

}  // namespace stoker
