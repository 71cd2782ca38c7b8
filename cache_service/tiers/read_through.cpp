#include "cache_service/tiers/read_through.h"

#include <algorithm>

#include "common/catching.h"
#include "services/host/trace.h"
#include "services/rpc/await.h"

namespace stoker::cache {
namespace {

constexpr Duration kLag = 2s;
constexpr std::size_t kMostFlights = 16384;

}  // namespace

/// One call of `fill`, which ends when its last flight has landed. A parcel that has been found
/// loses its address.
struct ReadThrough::Asker {
  std::vector<Parcel> wanted;
  Done done;

  ~Asker() {
    std::erase_if(wanted, [](const Parcel& parcel) { return parcel.address.empty(); });
    done(std::move(wanted));
  }
};

ReadThrough::ReadThrough(Tier& tier, StoreKeeper& keeper, const Clock& clock)
    : tier_(tier), keeper_(keeper), clock_(clock) {}

ReadThrough::~ReadThrough() { closing_ = true; }

bool ReadThrough::is_lagging() const {
  const Instant overdue = clock_.now() - kLag;
  return flights_.size() >= kMostFlights ||
         std::ranges::any_of(flights_, [&](const auto& one) { return one.second.since < overdue; });
}

void ReadThrough::fill(std::vector<Parcel> wanted, rpc::RequestId request, Done done) {
  const auto asker = std::make_shared<Asker>(std::move(wanted), std::move(done));
  const std::scoped_lock lock(mutex_);
  if (!tier_.is_up() || is_lagging()) {
    tier_.meters().errors.Increment(static_cast<double>(asker->wanted.size()));
    return;
  }
  std::vector<Parcel> batch;
  for (std::size_t i = 0; i < asker->wanted.size(); ++i) {
    const auto [flight, is_new] = flights_.try_emplace(asker->wanted[i].address, clock_.now());
    flight->second.askers.emplace_back(asker, i);
    if (is_new) {
      batch.push_back(asker->wanted[i]);
    }
    if (!batch.empty() && (batch.size() == tier_.batch() || i + 1 == asker->wanted.size())) {
      fetchers_.submit([this, request, parcels = std::exchange(batch, {})]() mutable {
        fetch(std::move(parcels), request);
      });
    }
  }
}

void ReadThrough::fetch(std::vector<Parcel> parcels, rpc::RequestId request) {
  const trace::Span span("read through", request, parcels.front().address);
  const rpc::InterruptScope scope([this] { return closing_.load(); });
  const auto present = tier_.is_up() && !closing_ ? catching([&] { return tier_.fetch(parcels); })
                                                  : Error{Code::kCancelled, {}};
  if (!present) {
    tier_.suspect(present.error());
  }
  const TierMeters& meters = tier_.meters();
  for (std::size_t i = 0; i < parcels.size(); ++i) {
    const bool missed = present && !(*present)[i];
    const bool kept = present && !missed && catching([&] { return keep(keeper_, parcels[i]); });
    if (missed) {
      meters.misses.Increment();
    } else {
      (kept ? meters.hits : meters.errors).Increment();
    }
    // Outlives the lock, since the last flight of an asker calls back.
    decltype(flights_)::node_type flight;
    const std::scoped_lock lock(mutex_);
    flight = flights_.extract(parcels[i].address);
    for (const auto& [asker, index] : flight.mapped().askers) {
      if (kept) {
        asker->wanted[index].address.clear();
      }
    }
  }
}

}  // namespace stoker::cache
