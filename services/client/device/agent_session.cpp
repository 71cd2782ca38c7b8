#include "services/client/device/agent_session.h"

#include <unistd.h>

#include "services/stack/connect.h"

namespace stoker::agent {

Result<std::shared_ptr<AgentSession>> AgentSession::connect(
    const Stack& stack, std::optional<std::string_view> address) {
  STOKER_ASSIGN(rpc::ChannelOptions options, address
                                                 ? channel_options(stack, Daemon::kAgent, *address)
                                                 : channel_options(stack, Daemon::kAgent));
  auto session = std::make_shared<AgentSession>(std::move(options));
  STOKER_ASSIGN(session->session_, session->channel_.connect(Deadline::after(30s)));
  return session;
}

AgentSession::AgentSession(rpc::ChannelOptions options)
    : owner_(::getpid()), channel_(std::move(options)) {}

bool AgentSession::in_owning_process() const { return ::getpid() == owner_; }

Status AgentSession::check() const {
  if (!in_owning_process()) {
    return fail(Code::kInvalidArgument,
                "this device was opened by process {}, and a forked child must open its own",
                owner_);
  }
  const State state = state_;
  if (state == State::kClosed) {
    return fail(Code::kInvalidArgument, "this device has been closed");
  }
  if (state == State::kLost || channel_.session() != session_) {
    return fail(Code::kDeviceLost,
                "the device agent has ended or stopped answering, and this device's kernels and "
                "tensors went with it; open the device again");
  }
  return {};
}

void AgentSession::close() {
  if (check()) {
    std::ignore = call<schema::AgentClose>();
    state_ = State::kClosed;
  }
}

void AgentSession::mark_lost() {
  // The agent may only be stalled. Ask it to close the session, so that it frees the memory if it
  // wakes.
  if (State open = State::kOpen;
      state_.compare_exchange_strong(open, State::kLost) && channel_.session() == session_) {
    rpc::Request<schema::AgentClose> request;
    channel_.send<schema::AgentClose>(request, Deadline::never(), [](const auto&) {});
  }
}

}  // namespace stoker::agent
