#include "checkpoint_stager/stager_service.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "checkpoint_stager/handover/final_flush.h"
#include "checkpoint_stager/handover/takeover.h"
#include "checkpoint_stager/memory/memory_by_job.h"
#include "checkpoint_stager/session/job_log.h"
#include "checkpoint_stager/session/rank_session.h"
#include "checkpoint_stager/session/restore_requests.h"
#include "common/random.h"
#include "common/resources.h"
#include "services/contracts/checkpoint/control_files.h"
#include "services/contracts/checkpoint/exit_status.h"
#include "services/contracts/checkpoint/wire.h"
#include "services/host/log.h"
#include "services/stack/connect.h"
#include "services/stack/user.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kReclaimPeriod = 100ms;
constexpr Duration kDeletionCheckPeriod = 1s;
constexpr size_t kMostWorkers = 8;

/// Serves a method to this host, and to other hosts whose CURVE keys have the right to checkpoints.
template <class Method, class Part>
void expose(rpc::Server& server, Part& part) {
  server.handle<Method>([&part](const rpc::Call<Method>& call) { part.serve(call); });
  server.expose<Method>(rpc::Right::kCheckpoints);
}

/// Routes each request to its `RankSession`, to `RestoreRequests` or to the `ReplicaHolder`.
class StagerService final : public host::Service {
 public:
  void declare(host::Settings& settings) override {
    settings.add("memory_budget", budget_,
                 "Memory for all ranks' slots; by default, half of what the stager may use");
    settings.add("snapshot_lifetime", snapshot_lifetime_,
                 "How long a dead job's stored steps stay in memory for its restart");
    settings.add("lease_time", lease_time_, 100ms, 10min,
                 "How long other jobs wait for a directory after this stager falls silent");
    settings.add("stop_timeout", stop_timeout_,
                 "How long a stager that is stopping tries an object store that is away");
    settings.add("share_unchanged", shares_unchanged_,
                 "Whether steps share the files of tensors that have not changed");
    settings.add_checked("peer", peer_, check_remote_address,
                         "KEY@HOST:PORT of the stager that keeps replicas of this one's snapshots");
    settings.add("peer_rate", peer_rate_, kibibytes(64),
                 "The most that is sent to the peer in a second");
  }

  Status start(const host::Context& host) override {
    // A limit on file size must fail one write, and not end the daemon.
    (void)std::signal(SIGXFSZ, SIG_IGN);
    ::umask(077);  // `JobDirectory` then widens each new file to its job's modes.
    const size_t workers = std::clamp<size_t>(usable_cpus(), 2, kMostWorkers);
    // NOLINTNEXTLINE(modernize-make-unique): the pools can be neither copied nor moved.
    context_.reset(new StagerContext{.loop = host.loop,
                                     .files = host.files,
                                     .clock = host.clock,
                                     .metrics = StagerMetrics(host.metrics),
                                     .descriptor_store = descriptor_store_,
                                     .lease_time = lease_time_,
                                     .shares_unchanged = shares_unchanged_,
                                     .allocators = ThreadPool(workers),
                                     .scanners = ThreadPool(workers)});
    stack_ = host.stack;
    user_ = user_name(::geteuid());
    local_copies_ = host.home.data_directory(Daemon::kStager) / "unwritten";
    pool_ = std::make_unique<SlotPool>(*context_);
    attempts_ = std::make_unique<AttemptTable>(*context_);
    const uint64_t origin = random_u64();
    replicas_ = std::make_unique<ReplicaHolder>(*context_, *pool_, origin);
    sender_ = std::make_unique<ReplicaSender>(*context_, *pool_, origin);
    STOKER_TRY(follow_peer());
    restores_ =
        std::make_unique<RestoreRequests>(*context_, *pool_, *attempts_, *replicas_, *sender_);
    // A private stager may inherit the variables of a job that systemd runs, but that job's
    // descriptor store is not the stager's to use.
    if (!host.is_private) {
      takeover_ = std::make_unique<Takeover>(*context_, *pool_, *attempts_);
    }
    reload();
    add_handlers(host.server);
    host.loop.every(kReclaimPeriod, [this] {
      pool_->reclaim(snapshot_lifetime_);
      measure_risk();
      context_->metrics.job_slot_bytes.set(memory_by_job(pool_->rings(), user_));
    });
    host.loop.every(kDeletionCheckPeriod, [this] { pool_->find_deleted_directories(); });
    return {};
  }

  void reload() override {
    pool_->set_budget(budget_);
    sender_->set_rate(peer_rate_);
    if (const Status followed = follow_peer(); !followed) {
      log::error("keeping the former peer: {}", followed.error().message);
    }
    context_->slots_changed.notify();
  }

  void drain(const std::function<void()>& done) override {
    is_draining_ = true;
    const Deadline deadline = Deadline::after(has_done_final_flush_ ? Duration() : stop_timeout_);
    flush_everything(*context_, *pool_, *attempts_, deadline, [this, done](const Unwritten& left) {
      // Give up the leases now. A trainer that is still running claims its directory again through
      // the next stager.
      for (const auto& [id, session] : sessions_) {
        if (session->claim()) {
          release_claim(*context_, session->claim());
        }
      }
      if (!left.empty()) {
        fail_at_exit();
        write_local_copies(*context_, left, local_copies_);
      }
      context_->queues.after([](const QueueName& queue) { return !queue.directory.empty(); }, done);
    });
  }

  [[nodiscard]] bool busy() const override {
    return context_->queues.is_writing() || !pool_->unwritten().empty();
  }

  [[nodiscard]] bool holds_work() const override { return busy() || replicas_->has_replicas(); }

 private:
  /// What becomes of a request that arrives while the stager is stopping.
  enum class WhileDraining : uint8_t { kServe, kHold };

  void add_handlers(rpc::Server& server) {
    server.handle<schema::StagerOpen>([this](const auto& call) { call.finish(open(call)); });
    route<schema::StagerClaim>(server, WhileDraining::kHold);
    route<schema::StagerRewind>(server, WhileDraining::kHold);
    route<schema::StagerRecover>(server, WhileDraining::kHold);
    route<schema::StagerReserve>(server, WhileDraining::kHold);
    route<schema::StagerAcquire>(server, WhileDraining::kHold);
    route<schema::StagerSeal>(server, WhileDraining::kHold);
    route<schema::StagerAbort>(server, WhileDraining::kServe);
    route<schema::StagerWait>(server, WhileDraining::kServe);
    server.handle<schema::StagerClose>([this](const auto& call) { close(call); });
    server.handle<schema::StagerFlush>([this](const auto& call) { flush(call); });
    server.handle<schema::StagerBorrow>([this](const auto& call) { restores_->serve(call); });
    server.handle<schema::StagerReturn>([this](const auto& call) { restores_->serve(call); });
    expose<schema::StagerList>(server, *restores_);
    expose<schema::StagerRead>(server, *restores_);
    expose<schema::StagerSettle>(server, *restores_);
    expose<schema::StagerReplicate>(server, *replicas_);
    expose<schema::StagerAppend>(server, *replicas_);
    expose<schema::StagerSync>(server, *replicas_);
    server.on_session_end([this](const rpc::Peer& peer) {
      restores_->end_session(peer.session);
      replicas_->end_session(peer.session);
      if (const auto session = sessions_.extract(peer.session)) {
        session.mapped()->end(RankSession::Ending::kDied);
        JobLog::note_departure(*session.mapped(), RankSession::Ending::kDied);
      }
    });
  }

  /// Has a method served by the caller's `RankSession`.
  template <class Method>
  void route(rpc::Server& server, WhileDraining policy) {
    server.handle<Method>([this, policy](const rpc::Call<Method>& call) {
      const auto found = sessions_.find(call.peer().session);
      if (is_draining_ && policy == WhileDraining::kHold) {
        // It stays unanswered until this stager exits, and the client then takes it to the next.
        unanswered_.push_back(std::make_shared<rpc::Call<Method>>(call));
      } else if (found == sessions_.end()) {
        call.fail(fail(Code::kUnavailable, "the stager does not know this writer"));
      } else {
        found->second->serve(call);
      }
    });
  }

  Status follow_peer() {
    if (peer_ != followed_peer_) {
      std::optional<rpc::ChannelOptions> options;
      if (!peer_.empty()) {
        STOKER_ASSIGN(options, channel_options(stack_, Daemon::kStager, peer_));
      }
      sender_->set_peer(options);
      followed_peer_ = peer_;
    }
    return {};
  }

  Result<rpc::Outgoing<schema::StagerOpen::Reply>> open(const rpc::Call<schema::StagerOpen>& call) {
    STOKER_ASSIGN(const WriterOptions options, read_options(call.request()));
    // A client that was interrupted before it heard the answer asks again.
    if (!sessions_.contains(call.peer().session)) {
      std::shared_ptr<Attempt> attempt = attempts_->find(options);
      if (attempt->world_size() != options.world_size || !attempt->join(options.rank)) {
        return fail(Code::kInvalidArgument,
                    "rank {} of {} does not fit attempt {}, which has {} ranks or that one already",
                    options.rank, options.world_size, options.attempt, attempt->world_size());
      }
      sessions_[call.peer().session] =
          std::make_shared<RankSession>(*context_, *pool_, *attempts_, std::move(attempt), options);
      job_log_.note_arrival(options, call.peer().pid);
    }
    rpc::Outgoing<schema::StagerOpen::Reply> reply;
    reply->setProtocol(kProtocolVersion);
    reply->setMemoryBudget(budget_.count);
    return reply;
  }

  void close(const rpc::Call<schema::StagerClose>& call) {
    using enum RankSession::Ending;
    std::shared_ptr<Claim> claim;
    if (const auto session = sessions_.extract(call.peer().session)) {
      std::vector<Fd> pipe = call.take_descriptors();
      claim = session.mapped()->claim();
      const auto ending = call.request().getKeepSnapshot() ? kClosedForRestart : kFinished;
      session.mapped()->end(ending, pipe.empty() ? Fd() : std::move(pipe[0]));
      JobLog::note_departure(*session.mapped(), ending);
    }
    // Pruned steps may still be being deleted. Answer only after that, since the caller may be
    // about to move or delete the directory.
    context_->queues.after(
        [&](const QueueName& queue) { return claim && queue == claim->store().queue(); },
        [&loop = context_->loop, call] { loop.post([call] { call.reply(); }); });
  }

  void flush(const rpc::Call<schema::StagerFlush>& call) {
    const auto answer = [this, call](const Unwritten& left) {
      has_done_final_flush_ = call.request().getIsFinal();
      if (left.empty()) {
        call.reply();
        return;
      }
      call.fail(fail(Code::kStorageError, "storage would not take {}{}", describe(left),
                     has_done_final_flush_
                         ? fmt::format("; the stager is putting a copy under {}", local_copies_)
                         : ""));
    };
    flush_everything(*context_, *pool_, *attempts_, Deadline::after(stop_timeout_), answer);
  }

  void measure_risk() {
    std::array<Duration, 3> worst{};
    double count = 0;
    for (const auto& [id, session] : sessions_) {
      if (const auto risk = session->at_risk()) {
        std::ranges::transform(worst, *risk, worst.begin(), std::ranges::max);
        ++count;
      }
    }
    StagerMetrics& metrics = context_->metrics;
    metrics.trainers.Set(count);
    metrics.at_risk_from_trainer.Set(to_seconds(worst[0]));
    metrics.at_risk_from_node.Set(to_seconds(worst[1]));
    metrics.at_risk_from_cluster.Set(to_seconds(worst[2]));
  }

  Bytes budget_{usable_memory().count / 2};
  Duration snapshot_lifetime_ = 30min;
  Duration lease_time_ = kDefaultLeaseTime;
  bool shares_unchanged_ = true;
  Duration stop_timeout_ = 1min;
  std::string peer_;
  Bytes peer_rate_ = mebibytes(256);

  std::string followed_peer_;
  Stack stack_;
  std::string user_;
  JobLog job_log_;
  Path local_copies_;
  DescriptorStore descriptor_store_;
  std::unique_ptr<SlotPool> pool_;
  std::unique_ptr<AttemptTable> attempts_;
  std::unique_ptr<ReplicaHolder> replicas_;
  std::unique_ptr<ReplicaSender> sender_;
  std::unique_ptr<Takeover> takeover_;
  std::unique_ptr<RestoreRequests> restores_;
  std::map<rpc::SessionId, std::shared_ptr<RankSession>> sessions_;
  bool is_draining_ = false;
  bool has_done_final_flush_ = false;  ///< A final flush has tried for `stop_timeout` already.
  std::vector<std::shared_ptr<void>> unanswered_;  ///< Calls left unanswered while draining.
  /// It is declared last so that it is destroyed first, which ends its threads before the objects
  /// that they use are gone.
  std::unique_ptr<StagerContext> context_;
};

}  // namespace

std::unique_ptr<host::Service> make_stager_service() { return std::make_unique<StagerService>(); }

}  // namespace stoker::checkpoint
