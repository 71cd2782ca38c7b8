#pragma once

#include <atomic>
#include <map>

#include "common/thread_pool.h"
#include "services/host/service.h"

namespace stoker::cache {

/// Exports the records of the host's live jobs as metrics. The cache does this because every
/// `stoker run` starts it, and because under systemd it serves all users from a fixed port.
class JobMetrics {
 public:
  /// Starts reading the records once a second.
  explicit JobMetrics(const host::Context& context);

  /// Whether a job was live at the last look. Thread-safe.
  bool has_live_jobs() const { return live_.Value() > 0; }

 private:
  void update();

  const Home home_;
  const Clock& clock_;
  host::Gauge& live_;
  host::JobSeries& attempt_;
  host::JobSeries& step_;
  host::JobSeries& step_age_;
  host::JobSeries& hung_;
  host::JobSeries& goodput_;
  host::JobSeries& spent_;
  host::JobSeries& lost_;
  host::JobSeries& failures_;
  /// A name service may be slow, so each user is looked up once.
  std::map<uid_t, std::string> user_names_;
  std::atomic<bool> is_reading_ = false;
  /// The records may be on a volume that hangs, which must hold up no lookup. This is declared
  /// last, so that its thread ends before anything that it uses is destroyed.
  ThreadPool reader_{1};
};

}  // namespace stoker::cache
