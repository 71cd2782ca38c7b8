#include "checkpoint_stager/stager_service.h"

#include <algorithm>
#include <csignal>

#include "checkpoint_stager/lending.h"
#include "checkpoint_stager/trainer.h"
#include "common/resources.h"

namespace stoker::checkpoint {
namespace {

constexpr Duration kReclaimPeriod = 250ms;
constexpr size_t kMostWorkers = 8;

WriterOptions read_options(schema::StagerOpen::Request::Reader request) {
  const double timeout = request.getCommitTimeoutSeconds();
  return {.directory = rpc::view(request.getDirectory()),
          .attempt = request.getAttempt(),
          .rank = request.getRank(),
          .world_size = request.getWorldSize(),
          .keep = request.getKeep(),
          .keep_every = request.getKeepEvery(),
          .skip_when_behind = request.getSkipWhenBehind(),
          .slots = request.getSlots(),
          .commit_timeout = timeout > 0 ? from_seconds(timeout) : Duration::zero()};
}

/// Routes each request to its session's `Trainer`, or to `Lending`.
class StagerService final : public host::Service {
 public:
  void declare(host::Settings& settings) override {
    settings.add("memory_budget", budget_,
                 "Memory for all ranks' slots; by default, half of what the stager may use");
    settings.add("snapshot_lifetime", snapshot_lifetime_,
                 "How long a dead job's snapshots stay in memory for its restart");
  }

  Status start(const host::Context& context) override {
    // A limit on file size must fail one write, and not end the daemon.
    (void)std::signal(SIGXFSZ, SIG_IGN);
    const size_t workers = std::clamp<size_t>(usable_cpus(), 2, kMostWorkers);
    // NOLINTNEXTLINE(modernize-make-unique): the pools can be neither copied nor moved.
    workshop_.reset(new Workshop{context.loop, context.files, context.clock,
                                 Instruments(context.metrics), [this] { answer_waiting(); },
                                 ThreadPool(workers), ThreadPool(workers)});
    pool_ = std::make_unique<SlotPool>(*workshop_);
    lending_ = std::make_unique<Lending>(*workshop_, *pool_);
    reload();

    rpc::Server& server = context.server;
    server.handle<schema::StagerOpen>([this](const auto& call) { call.finish(open(call)); });
    route<schema::StagerClaim>(server, WhileDraining::kHold);
    route<schema::StagerReserve>(server, WhileDraining::kHold);
    route<schema::StagerAcquire>(server, WhileDraining::kHold);
    route<schema::StagerSeal>(server, WhileDraining::kHold);
    route<schema::StagerAbort>(server, WhileDraining::kServe);
    route<schema::StagerWait>(server, WhileDraining::kServe);
    server.handle<schema::StagerClose>([this](const auto& call) { close(call); });
    server.handle<schema::StagerSettle>([this](const auto& call) { lending_->settle(call); });
    server.handle<schema::StagerList>([this](const auto& call) { lending_->list(call); });
    server.handle<schema::StagerBorrow>([this](const auto& call) { lending_->borrow(call); });
    server.handle<schema::StagerReturn>([this](const auto& call) {
      lending_->take_back(call.peer().session);
      call.reply();
    });
    server.on_session_end([this](const rpc::Peer& peer) {
      lending_->take_back(peer.session);
      end(peer.session, Trainer::Ending::kDied);
    });
    context.loop.every(kReclaimPeriod, [this] {
      pool_->reclaim(snapshot_lifetime_);
      std::erase_if(attempts_, [](const auto& attempt) { return attempt.second.expired(); });
    });
    return {};
  }

  void reload() override {
    pool_->set_budget(budget_);
    answer_waiting();
  }

  void drain(const std::function<void()>& done) override {
    draining_ = true;
    for (const auto& [id, attempt] : attempts_) {
      if (const std::shared_ptr<Attempt> live = attempt.lock()) {
        live->flush_all();
      }
    }
    after_lanes([](const Path&) { return true; }, done);
  }

  [[nodiscard]] bool busy() const override { return !workshop_->lanes.idle(); }

 private:
  enum class WhileDraining : uint8_t { kServe, kHold };

  template <class Method>
  void route(rpc::Server& server, WhileDraining policy) {
    server.handle<Method>([this, policy](const rpc::Call<Method>& call) {
      const auto found = trainers_.find(call.peer().session);
      if (draining_ && policy == WhileDraining::kHold) {
        // Unanswered until this stager exits; the client then takes it to the next.
        held_.push_back(std::make_shared<rpc::Call<Method>>(call));
      } else if (found == trainers_.end()) {
        call.fail(fail(Code::kUnavailable, "the stager does not know this writer"));
      } else {
        found->second->serve(call);
      }
    });
  }

  Status open(const rpc::Call<schema::StagerOpen>& call) {
    const WriterOptions options = read_options(call.request());
    STOKER_TRY(validate(options));
    if (trainers_.contains(call.peer().session)) {
      return {};  // The client was interrupted before it heard the first answer.
    }
    std::weak_ptr<Attempt>& known = attempts_[{options.directory, options.attempt}];
    std::shared_ptr<Attempt> attempt = known.lock();
    if (!attempt) {
      known = attempt = std::make_shared<Attempt>(*workshop_, options);
    }
    if (attempt->world_size() != options.world_size || !attempt->join(options.rank)) {
      return fail(Code::kInvalidArgument,
                  "rank {} of {} does not fit attempt {}, which has {} ranks or that one already",
                  options.rank, options.world_size, options.attempt, attempt->world_size());
    }
    trainers_[call.peer().session] =
        std::make_shared<Trainer>(*workshop_, *pool_, std::move(attempt), options, ++serial_);
    return {};
  }

  void close(const rpc::Call<schema::StagerClose>& call) {
    const Path directory = end(call.peer().session, call.request().getKeepSnapshot()
                                                        ? Trainer::Ending::kClosedKeepingSnapshot
                                                        : Trainer::Ending::kClosed);
    // Old steps may still be going, and the caller may be about to move or delete the directory.
    after_lanes([&](const Path& lane) { return lane == directory; }, [call] { call.reply(); });
  }

  /// Returns the trainer's directory, if there was one.
  Path end(rpc::SessionId session, Trainer::Ending ending) {
    const auto trainer = trainers_.extract(session);
    if (!trainer) {
      return {};
    }
    trainer.mapped()->end(ending);
    answer_waiting();
    return trainer.mapped()->directory();
  }

  void after_lanes(const std::function<bool(const Path&)>& chosen, EventLoop::Task task) {
    workshop_->lanes.after(chosen,
                           [&loop = workshop_->loop, task = std::move(task)] { loop.post(task); });
  }

  void answer_waiting() {
    // One rank's skip or eviction can end another's wait.
    for (bool again = true; again;) {
      again = false;
      for (const auto& [session, trainer] : trainers_) {
        again = trainer->answer_waiting() || again;
      }
    }
  }

  Bytes budget_{usable_memory().count / 2};
  Duration snapshot_lifetime_ = 30min;

  std::unique_ptr<SlotPool> pool_;
  std::unique_ptr<Lending> lending_;
  std::map<std::pair<Path, std::string>, std::weak_ptr<Attempt>> attempts_;
  std::map<rpc::SessionId, std::shared_ptr<Trainer>> trainers_;
  uint64_t serial_ = 0;
  bool draining_ = false;
  std::vector<std::shared_ptr<void>> held_;
  /// Last, so that its threads have ended before anything else goes.
  std::unique_ptr<Workshop> workshop_;
};

}  // namespace

std::unique_ptr<host::Service> make_stager_service() { return std::make_unique<StagerService>(); }

}  // namespace stoker::checkpoint
