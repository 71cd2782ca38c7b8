#include "cache_service/tiers/read_through.h"

#include <algorithm>

#include "common/catching.h"
#include "services/host/trace.h"
#include "services/rpc/await.h"

namespace stoker::cache {
namespace {

/// A tier counts as lagging while any fetch has been pending for this long.
constexpr Duration kLag = 2s;
constexpr std::size_t kMostPendingFetches = 16384;

}  // namespace

/// One call of `fill`. Each of its pending fetches holds a reference to it, so it is destroyed, and
/// calls `done`, when the last of them ends. An entry that was found is marked by an empty address.
struct ReadThrough::Caller {
  std::vector<TierEntry> wanted;
  Done done;

  ~Caller() {
    std::erase_if(wanted, [](const TierEntry& entry) { return entry.address.empty(); });
    done(std::move(wanted));
  }
};

ReadThrough::ReadThrough(Tier& tier, StoreManager& store_manager, const Clock& clock)
    : tier_(tier), store_manager_(store_manager), clock_(clock) {}

ReadThrough::~ReadThrough() { closing_ = true; }

bool ReadThrough::is_lagging() const {
  const Instant overdue = clock_.now() - kLag;
  return pending_.size() >= kMostPendingFetches ||
         std::ranges::any_of(pending_, [&](const auto& one) { return one.second.since < overdue; });
}

void ReadThrough::fill(std::vector<TierEntry> wanted, rpc::RequestId request, Done done) {
  const auto caller = std::make_shared<Caller>(std::move(wanted), std::move(done));
  const std::scoped_lock lock(mutex_);
  if (!tier_.is_up() || is_lagging()) {
    tier_.metrics().errors.Increment(static_cast<double>(caller->wanted.size()));
    return;
  }
  std::vector<TierEntry> batch;
  for (std::size_t i = 0; i < caller->wanted.size(); ++i) {
    const auto [pending, is_new] = pending_.try_emplace(caller->wanted[i].address, clock_.now());
    pending->second.callers.emplace_back(caller, i);
    if (is_new) {
      batch.push_back(caller->wanted[i]);
    }
    if (!batch.empty() &&
        (batch.size() == tier_.fetch_batch_size() || i + 1 == caller->wanted.size())) {
      fetchers_.submit([this, request, entries = std::exchange(batch, {})]() mutable {
        fetch(std::move(entries), request);
      });
    }
  }
}

void ReadThrough::fetch(std::vector<TierEntry> entries, rpc::RequestId request) {
  const trace::Span span("read through", request, entries.front().address);
  const rpc::InterruptScope scope([this] { return closing_.load(); });
  const auto present = tier_.is_up() && !closing_ ? catching([&] { return tier_.fetch(entries); })
                                                  : Error{Code::kCancelled, {}};
  if (!present) {
    tier_.report_failure(present.error());
  }
  const TierMetrics& metrics = tier_.metrics();
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const bool missed = present && !(*present)[i];
    const bool kept =
        present && !missed && catching([&] { return store_locally(store_manager_, entries[i]); });
    if (missed) {
      metrics.misses.Increment();
    } else {
      (kept ? metrics.hits : metrics.errors).Increment();
    }
    // This is declared before the lock so that it is destroyed after it. Destroying it may run a
    // caller's `done`, which must not happen under the lock.
    decltype(pending_)::node_type pending;
    const std::scoped_lock lock(mutex_);
    pending = pending_.extract(entries[i].address);
    for (const auto& [caller, index] : pending.mapped().callers) {
      if (kept) {
        caller->wanted[index].address.clear();
      }
    }
  }
}

}  // namespace stoker::cache
