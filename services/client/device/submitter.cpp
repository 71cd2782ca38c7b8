#include "services/client/device/submitter.h"

#include <algorithm>
#include <cstring>

#include "services/client/device/source_line.h"
#include "services/schema/rpc.capnp.h"

namespace stoker::agent {
namespace {

/// How long a wait spins before it sleeps. Waking from a futex costs tens of microseconds, which
/// would be much of the time of a short kernel.
constexpr Duration kSpin = 2ms;
constexpr Duration kPingPeriod = 5s;

/// Returns a number for the calling thread. Unlike a thread id, it is never reused.
uint64_t this_thread() {
  static std::atomic<uint64_t> next;
  thread_local const uint64_t mine = next++;
  return mine;
}

}  // namespace

Submitter::Submitter(std::shared_ptr<AgentSession> session, SharedMemory queue)
    : session_(std::move(session)),
      memory_(std::make_shared<SharedMemory>(std::move(queue))),
      relay_(session_->remote() ? std::make_shared<QueueRelay>(*session_, memory_) : nullptr) {
  for (const uint32_t stream : {kLoadStream, kDefaultStream}) {
    streams_[stream].started = streams_[stream].taken = true;
  }
}

Result<Submitter::Position> Submitter::submit(uint32_t stream, const QueuedCommand& command,
                                              KeepAlive keep_alive) {
  STOKER_ASSIGN(const auto lock, lock_with_room(stream));
  return append(stream, command, std::move(keep_alive));
}

Status Submitter::order_after(uint32_t stream, const Position& position) {
  STOKER_ASSIGN(const auto lock, lock_with_room(stream));
  if (position.epoch != epoch_) {
    return {};
  }
  QueuedCommand command{.operation = Operation::kWait};
  command.target = position.stream;
  command.position = position.count;
  append(stream, command, {});
  return {};
}

Result<bool> Submitter::reach(const Position& position, Wait wait) {
  Deadline ping = Deadline::after(kPingPeriod);
  for (bool first = true;; first = false) {
    {
      STOKER_ASSIGN(const auto lock, lock_current());
      if (const std::optional<Error>& fault = position.epoch->fault) {
        if (position.count <= position.epoch->completed[position.stream]) {
          return true;
        }
        mark_reported(position.stream, position.epoch.get());
        return *fault;
      }
      retire(position.stream);
      const StreamState& state = streams_[position.stream];
      if (position.count <= state.completed()) {
        return true;
      }
      if (wait == Wait::kNo) {
        return false;
      }
      if (!first) {
        // Publish the count again. If a kernel overwrote it, the executor could sleep for ever.
        queue().rings[position.stream].submitted = state.submitted;
        queue().rings[position.stream].work.wake();
      }
    }
    if (!first) {
      STOKER_TRY(rpc::check_interrupt());
    }
    if (ping.expired()) {
      // Check that the agent still answers. A stalled one would neither enforce the timeout nor
      // report a fault, so this wait might never end.
      STOKER_TRY(session_->call<schema::Ping>());
      ping = Deadline::after(kPingPeriod);
    }
    block_until(position, first && wait == Wait::kYes && !relay_);
  }
}

Result<bool> Submitter::drain(uint32_t first, uint32_t last, Wait wait) {
  std::vector<Position> ends;
  {
    STOKER_ASSIGN(const auto lock, lock_current());
    STOKER_TRY(take_fault(first, last));
    for (uint32_t stream = first; stream < last; ++stream) {
      if (!streams_[stream].in_flight.empty() && !streams_[stream].borrowed) {
        ends.push_back({epoch_, stream, streams_[stream].submitted});
      }
    }
  }
  for (const Position& end : ends) {
    Result<bool> reached = reach(end, wait);
    if (!reached) {
      const std::scoped_lock lock(mutex_);
      for (uint32_t stream = first; stream < last; ++stream) {
        mark_reported(stream, end.epoch.get());
      }
    }
    if (!reached || !*reached) {
      return reached;
    }
  }
  return true;
}

Result<uint32_t> Submitter::acquire_stream() {
  STOKER_ASSIGN(const auto lock, lock_current());
  return take_stream();
}

Result<uint32_t> Submitter::borrow_stream(uint32_t most) {
  while (true) {
    STOKER_ASSIGN(auto lock, lock_current());
    if (std::ranges::count(streams_, true, &StreamState::borrowed) < most) {
      STOKER_ASSIGN(const uint32_t stream, take_stream());
      streams_[stream].borrowed = true;
      return stream;
    }
    released_.wait_for(lock, rpc::kInterruptPeriod);
    lock.unlock();
    STOKER_TRY(rpc::check_interrupt());
  }
}

Result<uint32_t> Submitter::take_stream() {
  // Prefer a clean stream. One that was released with work or an unreported fault would pass those
  // on to its next user.
  const auto cost = [](const StreamState& state) {
    return std::tuple(state.taken, state.unreported != nullptr, state.in_flight.size());
  };
  auto* const state = std::ranges::min_element(streams_, {}, cost);
  if (state->taken) {
    return fail(Code::kOverloaded, "a device has at most {} streams at a time; reuse or drop one",
                kMaxStreams - kDefaultStream - 1);
  }
  const auto index = static_cast<uint32_t>(state - streams_.begin());
  if (!state->started) {
    rpc::Request<schema::AgentStartStream> request;
    request->setIndex(index);
    STOKER_TRY(session_->call<schema::AgentStartStream>(request));
  }
  state->started = state->taken = true;
  return index;
}

void Submitter::release_stream(uint32_t stream) {
  if (stream != kDefaultStream && session_->in_owning_process()) {
    const std::scoped_lock lock(mutex_);
    streams_[stream].taken = streams_[stream].borrowed = false;
    released_.notify_one();
  }
}

bool Submitter::retire() {
  const auto lock = lock_current();
  bool busy = false;
  for (uint32_t stream = 0; lock && stream < kMaxStreams; ++stream) {
    retire(stream);
    busy |= !streams_[stream].in_flight.empty();
  }
  return busy;
}

void Submitter::abandon() {
  const std::scoped_lock lock(mutex_);
  // Keep the commands themselves, or a waiting thread would take them for completed.
  for (StreamState& state : streams_) {
    for (InFlight& command : state.in_flight) {
      command.keep_alive.clear();
    }
  }
}

Result<std::unique_lock<std::mutex>> Submitter::lock_current() {
  STOKER_TRY(session_->check());
  std::unique_lock lock(mutex_);
  if (queue().faulted != 0) {
    STOKER_TRY(recover());
  }
  return lock;
}

Result<std::unique_lock<std::mutex>> Submitter::lock_with_room(uint32_t stream) {
  while (true) {
    STOKER_ASSIGN(auto lock, lock_current());
    STOKER_TRY(take_fault(stream, stream + 1));
    retire(stream);
    const StreamState& state = streams_[stream];
    if (state.in_flight.size() < kRingCapacity) {
      return lock;
    }
    const Position oldest{epoch_, stream, state.completed() + 1};
    lock.unlock();
    STOKER_TRY(reach(oldest, Wait::kYes));
  }
}

Submitter::Position Submitter::append(uint32_t stream, const QueuedCommand& command,
                                      KeepAlive keep_alive) {
  StreamState& state = streams_[stream];
  CommandRing& ring = queue().rings[stream];
  std::memcpy(&ring.commands[state.submitted % kRingCapacity], &command, command.used_bytes());
  ring.submitted = ++state.submitted;
  relay_ ? relay_->forward() : ring.work.ring();
  state.in_flight.push_back({this_thread(), std::move(keep_alive)});
  return {epoch_, stream, state.submitted};
}

void Submitter::retire(uint32_t stream) {
  StreamState& state = streams_[stream];
  if (state.in_flight.empty()) {
    return;
  }
  const uint64_t completed = queue().rings[stream].completed;
  while (completed <= state.submitted && state.completed() < completed) {
    state.in_flight.pop_front();
  }
}

Status Submitter::recover() {
  for (uint32_t stream = 0; stream < kMaxStreams; ++stream) {
    retire(stream);
    epoch_->completed[stream] = streams_[stream].completed();
    queue().rings[stream].submitted = streams_[stream].submitted;
  }
  if (relay_) {
    relay_->flush();
  }
  STOKER_ASSIGN(const auto reply, session_->call<schema::AgentRecover>());
  if (relay_) {
    relay_->restart();
  }
  std::vector<uint64_t> frames;
  for (const uint64_t address : reply->getFrames()) {
    frames.push_back(address);
  }
  const Error fault{static_cast<Code>(reply->getCode()), reply->getMessage()};
  const auto line = find_source_line(rpc::view(reply->getBinary()), frames);
  epoch_->fault = line ? within(*line, fault) : fault;
  for (StreamState& state : streams_) {
    for (const InFlight& lost : state.in_flight) {
      state.unreported = state.unreported_by_thread[lost.thread] = epoch_;
    }
    state.in_flight.clear();
  }
  epoch_ = std::make_shared<Epoch>();
  return {};
}

Status Submitter::take_fault(uint32_t first, uint32_t last) {
  for (uint32_t stream = first; stream < last; ++stream) {
    const StreamState& state = streams_[stream];
    const auto mine = state.unreported_by_thread.find(this_thread());
    const auto epoch = mine != state.unreported_by_thread.end() ? mine->second : state.unreported;
    // A borrowed stream's fault is reported only to the call that borrowed it, which asks about
    // that stream alone.
    if (epoch && epoch->fault && (!state.borrowed || last == first + 1)) {
      for (uint32_t other = first; other < last; ++other) {
        mark_reported(other, epoch.get());
      }
      return *epoch->fault;
    }
  }
  return {};
}

void Submitter::mark_reported(uint32_t stream, const Epoch* epoch) {
  StreamState& state = streams_[stream];
  if (state.unreported.get() == epoch) {
    state.unreported.reset();
  }
  if (const auto mine = state.unreported_by_thread.find(this_thread());
      mine != state.unreported_by_thread.end() && mine->second.get() == epoch) {
    state.unreported_by_thread.erase(mine);
  }
}

void Submitter::block_until(const Position& position, bool spin) const {
  CommandRing& ring = queue().rings[position.stream];
  const auto ready = [&] { return ring.completed >= position.count || queue().faulted != 0; };
  if (!spin || !spin_until(ready, kSpin)) {
    ring.progress.sleep_unless(ready, rpc::kInterruptPeriod);
  }
}

}  // namespace stoker::agent
