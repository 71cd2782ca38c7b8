#include "checkpoint_stager/save/storage_wait.h"

#include <algorithm>

#include "checkpoint_stager/retry_on_exhaustion.h"
#include "common/catching.h"
#include "services/host/log.h"

namespace stoker::checkpoint {

void StorageWait::begin(const std::shared_ptr<Claim>& claim, const Error& cause,
                        const Callbacks& callbacks) {
  if (std::exchange(is_active_, true)) {
    return;
  }
  cause_ = cause;
  if (pause_ == Duration::zero()) {
    log::warning("keeping the steps of {} in memory: {}", claim->store().path(), cause.message);
  }
  context_.metrics.outages.Increment();
  probe_later(claim, callbacks);
}

void StorageWait::end() {
  flags_->is_store_away = false;
  if (std::exchange(is_active_, false)) {
    ++serial_;
    context_.metrics.outages.Decrement();
    context_.slots_changed.notify();
  }
}

void StorageWait::probe_later(const std::shared_ptr<Claim>& claim, const Callbacks& callbacks) {
  const auto on_probed = [this, claim, callbacks, serial = serial_](const Status& state) {
    if (serial != serial_) {
      return;
    }
    if (!state && callbacks.keeps_waiting(state.error())) {
      cause_ = state.error();
      probe_later(claim, callbacks);
      return;
    }
    log::info("trying storage again for the steps of {}", claim->store().path());
    end();
    callbacks.resume();
  };
  const auto probe = [&loop = context_.loop, claim, on_probed] {
    const Status state = catching([&]() -> Status {
      STOKER_TRY(claim->check_may_write());
      return claim->store().probe();
    });
    retry_on_exhaustion([&] { loop.post([on_probed, state] { on_probed(state); }); });
  };
  pause_ = std::clamp(2 * pause_, claim->lease_time() / 16, 2 * claim->lease_time());
  context_.loop.after(pause_, [this, probe, serial = serial_] {
    if (serial == serial_) {
      context_.queues.submit(QueueName::unique(), probe);
    }
  });
}

}  // namespace stoker::checkpoint
