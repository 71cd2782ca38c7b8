#pragma once

#include "services/rpc/channel.h"
#include "services/stack/home.h"
#include "stoker/stack.h"

namespace stoker {

/// Returns the options for a channel to one daemon of a stack. It contacts nothing. The channel
/// starts the daemon at its first call, if the stack allows that.
Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon);

/// Fails with `InvalidArgument` unless the text is KEY@HOST:PORT.
Status check_remote_address(std::string_view address);

/// Returns the options for a channel to a daemon on another host, which will see this stack's key.
/// `address` is KEY@HOST:PORT, as `stoker status` shows it on that host.
Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon,
                                            std::string_view address);

}  // namespace stoker
