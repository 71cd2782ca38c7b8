#pragma once

#include "common/clock.h"
#include "services/rpc/endpoint.h"

/// Reaches a daemon whose sockets or lock have been deleted, as cleaners of old files do. Each
/// daemon also listens under a name in Linux's abstract namespace, where there is no file to
/// delete. A connection there carries no data: the daemon restores its endpoint, and then hangs up.
namespace stoker::rpc {

/// Takes the endpoint's abstract name. It fails if another process has that.
Result<Fd> listen_for_recalls(const Endpoint& endpoint);

/// Returns once this user's daemon has restored the endpoint, given it up or exited, and at once if
/// there is no such daemon in this network namespace. The error is `Timeout` or `Cancelled`.
Status recall(const Endpoint& endpoint, Deadline deadline);

}  // namespace stoker::rpc
