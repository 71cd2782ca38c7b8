#include "checkpoint_stager/session/job_log.h"

#include <algorithm>

#include "services/host/log.h"

namespace stoker::checkpoint {
namespace {

constexpr size_t kMostAnnounced = 256;

std::string rank_and_job(const WriterOptions& writer) {
  return fmt::format(R"(rank {} of job "{}"{})", writer.rank, writer.job.name,
                     writer.job.id.empty() ? "" : fmt::format(" ({})", writer.job.id));
}

}  // namespace

void JobLog::note_arrival(const WriterOptions& writer, pid_t process) {
  if (!writer.directory) {
    if (std::ranges::count(announced_, process) != 0) {
      return;
    }
    announced_.push_front(process);
    announced_.resize(std::min(announced_.size(), kMostAnnounced));
  }
  log::info("{} arrived as process {}, to save {}", rank_and_job(writer), process,
            writer.directory ? fmt::format("steps in {}", *writer.directory) : "files");
}

void JobLog::note_departure(const RankSession& session, RankSession::Ending ending) {
  using enum RankSession::Ending;
  const WriterOptions& writer = session.options();
  const std::string last = session.last_save().empty()
                               ? "it had saved nothing"
                               : fmt::format("its last save was {}", session.last_save());
  if (!writer.directory) {
    // The session of `stoker.save` lasts as long as its process, whether that succeeds or not.
    if (ending == kDied) {
      log::info("{} has ended; {}", rank_and_job(writer), last);
    }
  } else if (ending == kDied) {
    log::warning("{} died, or left without closing; {}", rank_and_job(writer), last);
  } else {
    log::info("{} {}; {}", rank_and_job(writer),
              ending == kFinished ? "finished" : "closed, and may restart", last);
  }
}

}  // namespace stoker::checkpoint
