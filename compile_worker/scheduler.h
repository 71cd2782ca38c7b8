#pragma once

#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "common/event_loop.h"
#include "compile_worker/job_queue.h"
#include "compile_worker/worker.h"
#include "services/rpc/call.h"
#include "services/schema/compile.capnp.h"

namespace stoker::compile {

using Submission = rpc::Call<schema::CompileSubmit>;

struct Capacity {
  std::size_t workers = 1;
  std::size_t queue = 1;
  Limits limits;
};

/// The jobs that wait or run, and the requests that wait for them. Equal requests share a job,
/// which is dropped or killed when the last of them leaves. Each running job has a thread, so an
/// idle pool has none. Only the loop's thread may use it.
class Scheduler {
 public:
  Scheduler(EventLoop& loop, Worker& worker, const Clock& clock, host::Metrics& metrics);

  void resize(const Capacity& capacity);
  /// `Overloaded` if the queue is full.
  void submit(const Submission& call, std::shared_ptr<const ReadyJob> ready);
  /// Answers the requests that `leaves` picks with `why`.
  void withdraw(const std::function<bool(const Submission&)>& leaves, const Error& why);
  /// Sends every request, now and from now on, back to its client, and calls `done` once no
  /// compiler runs.
  void close(std::function<void()> done);

  bool busy() const { return !jobs_.empty(); }

 private:
  struct Waiter {
    Submission call;
    Instant since;
    std::size_t depth;
  };
  struct Entry {
    std::shared_ptr<const ReadyJob> ready;
    std::vector<Waiter> waiters;
    Instant queued;
    Instant started;
    std::jthread thread;  ///< Joinable once the job has started.
  };

  void dispatch();
  void leave_queue(const Entry& entry);
  void finish(JobId id, const Result<Finished>& outcome);

  EventLoop& loop_;
  Worker& worker_;
  const Clock& clock_;
  Capacity capacity_;
  JobQueue queue_;
  std::map<std::string, JobId> by_key_;  ///< Only jobs that someone still waits for.
  std::uint64_t last_id_ = 0;
  bool closed_ = false;
  std::function<void()> on_idle_;

  host::Counter& enqueued_;
  host::Counter& dequeued_;
  host::Counter& merged_;
  host::Counter& refused_;
  host::Counter& cancelled_;
  host::Counter& failed_;
  host::Counter& returned_;
  host::Gauge& depth_;
  host::Gauge& greatest_depth_;
  host::Gauge& busy_workers_;
  host::Gauge& worker_limit_;
  host::Histogram& wait_seconds_;

  std::map<JobId, Entry> jobs_;
};

}  // namespace stoker::compile
