#pragma once

#include "services/rpc/channel.h"
#include "services/stack/home.h"
#include "stoker/stack.h"

namespace stoker {

/// How to reach one daemon of a stack, starting it if the stack allows. Talks to nothing yet.
Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon);

/// Whether the text is KEY@HOST:PORT.
Status check_remote_address(std::string_view address);

/// How to reach a daemon on another host, as the stack's own key. `address` is KEY@HOST:PORT, which
/// `stoker status` shows there.
Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon,
                                            std::string_view address);

}  // namespace stoker
