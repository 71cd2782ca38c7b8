#include "compile_worker/queue/scheduler.h"

#include <algorithm>

#include "common/catching.h"
#include "services/host/log.h"
#include "services/host/trace.h"

namespace stoker::compile {
namespace {

constexpr int kMostAttempts = 3;

Error closing() { return fail(Code::kOverloaded, "stoker-compile is shutting down"); }

BuildLimits stricter(const BuildLimits& a, const BuildLimits& b) {
  return {std::min(a.time, b.time), std::min(a.memory, b.memory), std::min(a.output, b.output)};
}

}  // namespace

Scheduler::Scheduler(EventLoop& loop, Worker& worker, const Clock& clock, host::Metrics& metrics)
    : loop_(loop), worker_(worker), clock_(clock), metrics_(metrics) {}

void Scheduler::submit(PoolRequest request, std::shared_ptr<const ReadyBuild> ready) {
  if (closed_) {
    request.answer(closing());
    return;
  }
  Entry fresh{.ready = std::move(ready),
              .space = request.space,
              .limits = request.limits,
              .may_run_remotely = !request.space.empty()};
  const Instant now = clock_.now();
  if (const auto equal = by_name_.find(fresh.name()); equal != by_name_.end()) {
    metrics_.merged.Increment();
    queue_.raise(equal->second, request.priority);
    builds_by_id_.at(equal->second).waiters.push_back({std::move(request), now, queue_.waiting()});
    return;
  }
  if (queue_.waiting() >= capacity_.queue) {
    metrics_.refused.Increment();
    request.answer(fail(Code::kOverloaded,
                        "the compile queue is full at {} builds; raise compile.queue_limit",
                        capacity_.queue));
    return;
  }
  const BuildId id{++last_id_};
  by_name_[fresh.name()] = id;
  queue_.push(id, request.owner, request.priority);
  fresh.waiters.push_back({std::move(request), now, queue_.waiting()});
  enter_queue(builds_by_id_[id] = std::move(fresh));
  dispatch();
}

void Scheduler::dispatch() {
  while (const auto id = has_free_worker() ? queue_.pop() : std::nullopt) {
    ++running_here_;
    start(*id, [this](const auto& ready, const BuildLimits& limits, const std::stop_token& stop) {
      return worker_.compile(*ready, limits, stop);
    });
  }
  metrics_.busy_workers.Set(static_cast<double>(running_here_));
  changed_();
  if (on_idle_ && builds_by_id_.empty()) {
    std::exchange(on_idle_, {})();
  }
}

void Scheduler::start(BuildId id, CompileFunction build) {
  Entry& entry = builds_by_id_.at(id);
  leave_queue(entry);
  entry.started = clock_.now();
  entry.running = true;
  const auto report = [this, id](Result<WorkerResult> outcome) {
    loop_.post(
        [this, id, outcome = std::move(outcome)]() mutable { finish(id, std::move(outcome)); });
  };
  const auto run = [this, build = std::move(build), ready = entry.ready, space = entry.space,
                    limits = stricter(capacity_.limits, entry.limits.value_or(capacity_.limits)),
                    request = entry.waiters.front().request.id,
                    first = ++entry.attempts == 1](const std::stop_token& stop) {
    const trace::Span span("job", request, ready->spec.source_path);
    return worker_.get_or_build(*ready, space, stop, [&] {
      const trace::Span compiling("compile");
      metrics_.builds.Increment(first && !ready->spec.headers_only ? 1 : 0);
      return build(ready, limits, stop);
    });
  };
  const Status started = catching([&] {
    entry.thread = std::jthread([run, report](const std::stop_token& stop) {
      report(catching([&] { return run(stop); }));
    });
  });
  if (!started) {
    report(started.error());
  }
}

void Scheduler::finish(BuildId id, Result<WorkerResult> outcome) {
  Entry& entry = builds_by_id_.at(id);
  entry.running = false;
  if (entry.thread.joinable()) {
    entry.thread.join();
  }
  const bool was_remote = std::exchange(entry.is_remote, false);
  running_here_ -= was_remote ? 0 : 1;

  const bool died = !outcome && outcome.error().code == Code::kUnavailable;
  const bool host_failed = was_remote && !outcome && outcome.error().code != Code::kCompileError;
  if ((died || host_failed) && !entry.waiters.empty()) {
    log::warning("{}: {}", entry.ready->spec.source_path, outcome.error().message);
    if (entry.attempts < kMostAttempts) {
      // A build goes to another host again only if its worker died, since any other failure is
      // likely to recur there. The last attempt is always made on this host.
      entry.may_run_remotely = entry.may_run_remotely && died && entry.attempts + 1 < kMostAttempts;
      metrics_.retries.Increment();
      queue_.put_back(id);
      enter_queue(entry);
      dispatch();
      return;
    }
    outcome = fail(Code::kUnsupported, "the pool's compiler was killed {} times", entry.attempts);
  }

  const Entry ended = std::move(builds_by_id_.extract(id).mapped());
  queue_.remove(id);
  if (!ended.waiters.empty()) {
    by_name_.erase(ended.name());
    answer(ended, outcome);
  }
  dispatch();
}

void Scheduler::answer(const Entry& entry, const Result<WorkerResult>& outcome) {
  if (!outcome && outcome.error().code == Code::kCompileError) {
    metrics_.failed.Increment();
  } else if (!outcome) {
    metrics_.returned.Increment();
    log::info("{} goes back to its client: {}", entry.ready->spec.source_path,
              outcome.error().message);
  }
  for (const Waiter& waiter : entry.waiters) {
    if (!outcome) {
      waiter.request.answer(outcome.error());
      continue;
    }
    const bool reused = outcome->reused || &waiter != entry.waiters.data();
    const Duration waited = std::max(entry.started - waiter.since, Duration::zero());
    waiter.request.answer(PoolResult{outcome->packed_product, reused, waited,
                                     static_cast<std::uint32_t>(waiter.queue_depth)});
  }
}

void Scheduler::withdraw(const std::function<bool(const PoolRequest&)>& leaves, const Error& why) {
  for (auto build = builds_by_id_.begin(); build != builds_by_id_.end();) {
    const auto current = build++;
    Entry& entry = current->second;
    const auto left = std::erase_if(entry.waiters, [&](const Waiter& waiter) {
      if (!leaves(waiter.request)) {
        return false;
      }
      waiter.request.answer(why);
      return true;
    });
    if (left == 0 || !entry.waiters.empty()) {
      continue;
    }
    metrics_.cancelled.Increment();
    by_name_.erase(entry.name());
    if (entry.running) {
      // This kills the compiler. `finish` removes the build once its thread has ended.
      entry.thread.request_stop();
    } else {
      leave_queue(entry);
      queue_.remove(current->first);
      builds_by_id_.erase(current);
    }
  }
}

void Scheduler::close(std::function<void()> done) {
  closed_ = true;
  on_idle_ = std::move(done);
  withdraw([](const PoolRequest&) { return true; }, closing());
  dispatch();
}

void Scheduler::resize(const PoolCapacity& capacity) {
  capacity_ = capacity;
  metrics_.worker_limit.Set(static_cast<double>(capacity.workers));
  dispatch();
}

const ToolchainName* Scheduler::find_for_remote(const Filter& fits) const {
  for (const auto& [id, entry] : builds_by_id_) {
    if (entry.may_run_remotely && !entry.running && fits(entry.ready->spec.toolchain)) {
      return &entry.ready->spec.toolchain;
    }
  }
  return nullptr;
}

void Scheduler::start_remotely(const Filter& fits, CompileFunction build) {
  const auto id = queue_.pop([&](BuildId waiting) {
    const Entry& entry = builds_by_id_.at(waiting);
    return entry.may_run_remotely && fits(entry.ready->spec.toolchain);
  });
  if (id) {
    builds_by_id_.at(*id).is_remote = true;
    start(*id, std::move(build));
  }
}

void Scheduler::enter_queue(Entry& entry) {
  entry.queued = clock_.now();
  metrics_.enqueued.Increment();
  metrics_.depth.Increment();
  metrics_.greatest_depth.Set(std::max(metrics_.greatest_depth.Value(), metrics_.depth.Value()));
}

void Scheduler::leave_queue(const Entry& entry) {
  metrics_.dequeued.Increment();
  metrics_.depth.Decrement();
  metrics_.wait_seconds.Observe(to_seconds(clock_.now() - entry.queued));
}

}  // namespace stoker::compile
