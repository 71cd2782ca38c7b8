#include "services/client/connect.h"

#include "common/subprocess.h"
#include "common/text.h"
#include "services/client/keys.h"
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

Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon,
                                            std::string_view address) {
  STOKER_ASSIGN(const Home home, Home::find(stack.home));
  address = trim(address);
  const std::size_t at = address.find('@');
  const auto key = parse_key(address.substr(0, at));
  if (!key || at == std::string_view::npos || address.find(':', at) == std::string_view::npos) {
    return fail(Code::kInvalidArgument,
                R"("{}" is not KEY@HOST:PORT; `stoker status` on that host shows its address)",
                printable(address));
  }
  STOKER_ASSIGN(rpc::Identity identity, identity_of(home));
  return rpc::ChannelOptions{
      .endpoint = home.endpoint(daemon),
      .remote = rpc::Remote{std::string(address.substr(at + 1)), *key, std::move(identity)}};
}

}  // namespace stoker
