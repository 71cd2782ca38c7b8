#include "compile_worker/scheduler.h"

#include <algorithm>

#include "services/host/log.h"

namespace stoker::compile {
namespace {

Error closing() { return fail(Code::kOverloaded, "stoker-compile is shutting down"); }

}  // namespace

Scheduler::Scheduler(EventLoop& loop, Worker& worker, const Clock& clock, host::Metrics& metrics)
    : loop_(loop),
      worker_(worker),
      clock_(clock),
      enqueued_(metrics.counter("stoker_compile_jobs_enqueued_total", "Jobs put in the queue.")),
      dequeued_(metrics.counter("stoker_compile_jobs_dequeued_total",
                                "Jobs that left the queue, started or cancelled.")),
      merged_(metrics.counter("stoker_compile_requests_merged_total",
                              "Requests that joined an equal job.")),
      refused_(metrics.counter("stoker_compile_requests_refused_total",
                               "Requests that found the queue full.")),
      cancelled_(metrics.counter("stoker_compile_jobs_cancelled_total",
                                 "Jobs that everyone stopped waiting for.")),
      failed_(metrics.counter("stoker_compile_jobs_failed_total",
                              "Jobs that ended in a compile error or at a limit.")),
      returned_(metrics.counter("stoker_compile_jobs_returned_total",
                                "Jobs that the pool tried, and left for the client to build.")),
      depth_(metrics.gauge("stoker_compile_queue_depth", "Jobs waiting for a worker.")),
      greatest_depth_(metrics.gauge("stoker_compile_queue_depth_max",
                                    "The most jobs that have been in the queue at once.")),
      busy_workers_(metrics.gauge("stoker_compile_workers", "Workers, each with a job.")),
      worker_limit_(metrics.gauge("stoker_compile_workers_limit", "The most workers allowed.")),
      wait_seconds_(metrics.histogram("stoker_compile_queue_wait_seconds",
                                      "How long jobs were in the queue.")) {}

void Scheduler::resize(const Capacity& capacity) {
  capacity_ = capacity;
  worker_limit_.Set(static_cast<double>(capacity.workers));
  dispatch();
}

void Scheduler::submit(const Submission& call, std::shared_ptr<const ReadyJob> ready) {
  if (closed_ || call.abandoned()) {
    return call.fail(closing());
  }
  const auto priority = std::min(BuildPriority{call.request().getPriority()}, BuildPriority::kHigh);
  const Instant now = clock_.now();
  if (const auto equal = by_key_.find(ready->key.name); equal != by_key_.end()) {
    merged_.Increment();
    queue_.raise(equal->second, priority);
    jobs_.at(equal->second).waiters.push_back({call, now, queue_.waiting()});
    return;
  }
  if (queue_.waiting() >= capacity_.queue) {
    refused_.Increment();
    return call.fail(fail(Code::kOverloaded,
                          "the compile queue is full at {} jobs; raise compile.queue_limit",
                          capacity_.queue));
  }
  const JobId id{++last_id_};
  by_key_[ready->key.name] = id;
  queue_.push(id, {call.peer().uid, std::string(rpc::view(call.request().getShare()))}, priority);
  jobs_[id] = {std::move(ready), {{call, now, queue_.waiting()}}, now, {}, {}};
  enqueued_.Increment();
  depth_.Increment();
  greatest_depth_.Set(std::max(greatest_depth_.Value(), depth_.Value()));
  dispatch();
}

void Scheduler::leave_queue(const Entry& entry) {
  dequeued_.Increment();
  depth_.Decrement();
  wait_seconds_.Observe(to_seconds(clock_.now() - entry.queued));
}

void Scheduler::dispatch() {
  while (queue_.running() < capacity_.workers) {
    const auto id = queue_.pop();
    if (!id) {
      break;
    }
    Entry& entry = jobs_.at(*id);
    leave_queue(entry);
    entry.started = clock_.now();
    entry.thread = std::jthread([this, id = *id, ready = entry.ready,
                                 limits = capacity_.limits](const std::stop_token& stop) {
      loop_.post([this, id, outcome = worker_.run(*ready, limits, stop)] { finish(id, outcome); });
    });
  }
  busy_workers_.Set(static_cast<double>(queue_.running()));
  if (on_idle_ && jobs_.empty()) {
    std::exchange(on_idle_, {})();
  }
}

void Scheduler::finish(JobId id, const Result<Finished>& outcome) {
  const Entry entry = std::move(jobs_.extract(id).mapped());
  queue_.remove(id);
  dispatch();
  if (entry.waiters.empty()) {
    return;
  }
  by_key_.erase(entry.ready->key.name);
  const bool returned = !outcome && outcome.error().code != Code::kCompileError;
  if (!outcome) {
    (returned ? returned_ : failed_).Increment();
  }
  if (returned) {
    log::info("{} goes back to its client: {}", entry.ready->job.source_path,
              outcome.error().message);
  }
  for (const Waiter& waiter : entry.waiters) {
    if (returned) {
      waiter.call.fail(outcome.error());
      continue;
    }
    Submission::Reply reply;
    if (outcome) {
      reply->setProduct(rpc::data(outcome->packed_product));
      reply->setReused(outcome->reused || &waiter != entry.waiters.data());
    } else {
      reply->setFailure(rpc::data(outcome.error().message));
    }
    const Duration waited = std::max(entry.started - waiter.since, Duration::zero());
    reply->setQueueWaitNanos(static_cast<std::uint64_t>(waited.count()));
    reply->setQueueDepth(static_cast<std::uint32_t>(waiter.depth));
    waiter.call.reply(std::move(reply));
  }
}

void Scheduler::withdraw(const std::function<bool(const Submission&)>& leaves, const Error& why) {
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    const auto current = job++;
    Entry& entry = current->second;
    const auto left = std::erase_if(entry.waiters, [&](const Waiter& waiter) {
      if (!leaves(waiter.call)) {
        return false;
      }
      waiter.call.fail(why);
      return true;
    });
    if (left == 0 || !entry.waiters.empty()) {
      continue;
    }
    cancelled_.Increment();
    by_key_.erase(entry.ready->key.name);
    if (entry.thread.joinable()) {
      entry.thread.request_stop();
    } else {
      leave_queue(entry);
      queue_.remove(current->first);
      jobs_.erase(current);
    }
  }
}

void Scheduler::close(std::function<void()> done) {
  closed_ = true;
  on_idle_ = std::move(done);
  withdraw([](const Submission&) { return true; }, closing());
  dispatch();
}

}  // namespace stoker::compile
