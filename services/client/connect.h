#pragma once

#include "services/client/home.h"
#include "services/rpc/channel.h"
#include "stoker/stack.h"

namespace stoker {

/// How to reach one daemon of a stack, starting it if the stack allows. Talks to nothing yet.
Result<rpc::ChannelOptions> channel_options(const Stack& stack, Daemon daemon);

}  // namespace stoker
