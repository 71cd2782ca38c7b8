#include "compile_worker/remote/joined_pool.h"

#include <algorithm>

#include "common/catching.h"
#include "services/contracts/compile/build_messages.h"
#include "services/host/log.h"

namespace stoker::compile {
namespace {

constexpr Duration kSilenceAllowed = 5s;
constexpr Duration kRetryPeriod = 1s;
constexpr Duration kSearchLasts = 5min;
/// Enough for all that the input store holds.
constexpr int kMostFetches = 128;

}  // namespace

Borrower::Borrower(rpc::ChannelOptions lender, EventLoop& loop, Scheduler& scheduler,
                   Intake& intake)
    : loop_(loop),
      scheduler_(scheduler),
      intake_(intake),
      address_(lender.remote.value_or(rpc::Remote{}).address),
      channel_(with_silence_limit(std::move(lender), kSilenceAllowed)) {}

template <class Method, class Done>
void Borrower::send(rpc::Request<Method>& request, const Done& done) {
  channel_.send<Method>(request, Deadline::never(), [&loop = loop_, done](auto reply) {
    loop.post([done, reply = std::move(reply)] { done(reply); });
  });
}

void Borrower::ask() {
  if (asking_ || !scheduler_.has_free_worker()) {
    return;
  }
  std::erase_if(toolchains_, [](const auto& entry) { return entry.second.stale.expired(); });
  std::vector<Digest> have;
  std::vector<Digest> lack;
  for (const auto& [digest, search] : toolchains_) {
    (search.found ? have : lack).push_back(digest);
  }
  rpc::Request<schema::CompileBorrow> request;
  write_digests(have, request->initHave(static_cast<unsigned>(have.size())));
  write_digests(lack, request->initLack(static_cast<unsigned>(lack.size())));
  request->setPrompt(!joined_);
  asking_ = true;
  send<schema::CompileBorrow>(request, [this](const Result<Offer>& offer) {
    const Status considered = offer ? consider(*offer) : offer.error();
    report(considered);
    if (!considered) {
      loop_.after(kRetryPeriod, [this] { ask_again(); });
    } else if (!offer->get().isLookFor() && !offer->get().isJob()) {
      ask_again();
    }
  });
}

void Borrower::ask_again() {
  asking_ = false;
  ask();
}

void Borrower::report(const Status& status) {
  if (status && !joined_) {
    log::info("joined the pool at {}", address_);
  }
  joined_ = status.ok();
  const Status health = status ? status : within("cannot join " + address_, status.error());
  if (!health && (health_ || health_.error().message != health.error().message)) {
    log::warning("{}", health.error().message);
  }
  health_ = health;
}

Status Borrower::consider(const Offer& offer) {
  if (offer->isLookFor()) {
    STOKER_ASSIGN(const ToolchainName name, read_toolchain(offer->getLookFor()));
    look_for(name);
  } else if (offer->isJob()) {
    STOKER_ASSIGN(Job job, read_job(offer->getJob()));
    take(offer, std::move(job));
  }
  return {};
}

void Borrower::look_for(const ToolchainName& name) {
  intake_.submit([this, name] {
    const auto toolchain = catching([&] { return intake_.toolchains().find(name); });
    if (!toolchain) {
      log::warning("taking no jobs for the {} at {}: {}", name.kind, name.program,
                   toolchain.error().message);
    }
    loop_.post([this, digest = name.digest, found = toolchain.ok()] {
      toolchains_.insert_or_assign(digest, Search{found, Deadline::after(kSearchLasts)});
      ask_again();
    });
  });
}

void Borrower::take(const Offer& offer, Job job) {
  const std::uint64_t loan = offer->getLoan();
  const Request request{
      .owner = {~uid_t{0}, address_},
      .session = std::nullopt,
      .ticket = loan,
      .space = "",
      .limits = Limits{Duration(offer->getTimeLimitNanos()), Bytes{offer->getMemoryLimit()},
                       Bytes{offer->getOutputLimit()}},
      .answer = std::bind_front(&Borrower::deliver, this, loan)};
  loans_.insert(loan);
  intake_.submit([this, request, job = std::move(job)] {
    const auto ready = catching([&] { return gather(request.ticket, job); });
    loop_.post([this, request, digest = job.toolchain.digest, ready] {
      if (!ready) {
        toolchains_.erase(digest);  // It may have gone.
        request.answer(ready.error());
      } else if (loans_.contains(request.ticket)) {
        scheduler_.submit(request, *ready);
      }
      ask_again();
    });
  });
}

Result<std::shared_ptr<const ReadyJob>> Borrower::gather(std::uint64_t loan, const Job& job) {
  for (int round = 0; round < kMostFetches; ++round) {
    std::vector<Digest> missing;
    auto ready = intake_.admit(job, missing);
    if (!ready || *ready) {
      return ready;
    }
    rpc::Request<schema::CompileFetch> request;
    request->setLoan(loan);
    write_digests(missing, request->initDigests(static_cast<unsigned>(missing.size())));
    STOKER_ASSIGN(const auto reply,
                  channel_.call<schema::CompileFetch>(request, Deadline::never()));
    STOKER_TRY(intake_.add(reply->getContents()));
  }
  return fail(Code::kUnsupported, "the job's inputs are more than this host can hold");
}

void Borrower::deliver(std::uint64_t loan, const Result<Answer>& answer) {
  if (!loans_.contains(loan)) {
    return;
  }
  rpc::Request<schema::CompileDeliver> request;
  request->setLoan(loan);
  if (answer) {
    request->setProduct(rpc::data(answer->finished.packed_product));
  } else {
    request->setErrorCode(static_cast<std::uint16_t>(answer.error().code));
    request->setErrorMessage(rpc::data(answer.error().message));
  }
  send<schema::CompileDeliver>(request, [this, loan](const auto&) { loans_.erase(loan); });
}

void Borrower::renew() {
  if (loans_.empty() || !intake_.health()) {
    return;
  }
  const std::vector<std::uint64_t> held(loans_.begin(), loans_.end());
  rpc::Request<schema::CompileRenew> request;
  request->setLoans(kj::arrayPtr(held.data(), held.size()));
  send<schema::CompileRenew>(request, [this, held](const auto& reply) {
    if (reply) {
      for (const std::uint64_t loan : reply->get().getEnded()) {
        drop(loan);
      }
    } else {
      std::ranges::for_each(held, std::bind_front(&Borrower::drop, this));
    }
  });
}

void Borrower::drop(std::uint64_t loan) {
  loans_.erase(loan);
  scheduler_.withdraw(
      [&](const Request& request) { return !request.session && request.ticket == loan; },
      fail(Code::kCancelled, "the job is no longer wanted"));
}

}  // namespace stoker::compile
