#include "cache_service/tiers/write_behind.h"

#include "common/catching.h"
#include "services/contracts/cache/wire.h"
#include "services/host/trace.h"
#include "services/rpc/await.h"

namespace stoker::cache {
namespace {

constexpr std::size_t kMostQueued = 100'000;
constexpr std::size_t kBatchCount = 256;
constexpr Bytes kBatchSize = mebibytes(8);
constexpr Duration kCheckWhileDown = 1s;
constexpr Duration kCheckWhileUp = 30s;
/// A batch is dropped after this many failed attempts. It may be too large for a slow link, and
/// would otherwise hold up the queue for ever.
constexpr int kMostRefusals = 3;

/// Fills in `entry` from the store. Returns nothing if it has gone, or is too large to send.
std::optional<TierEntry> read_tier_entry(StoreManager& store_manager, TierEntry entry) {
  const auto store = store_manager.read();
  if (!store) {
    return std::nullopt;
  }
  const auto found = (*store)->get(entry.address, kMaxRemoteValue,
                                   [&](std::string_view value) { entry.value = value; });
  auto fields = (*store)->fields(entry.address);
  if (!found || found->state != Store::Found::State::kRead || !fields) {
    return std::nullopt;
  }
  entry.cost = found->entry.cost;
  entry.fields = *std::move(fields);
  return entry;
}

}  // namespace

WriteBehind::WriteBehind(Tier& tier, StoreManager& store_manager)
    : tier_(tier),
      store_manager_(store_manager),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void WriteBehind::add(const std::string& address, bool replace) {
  const std::scoped_lock lock(mutex_);
  if (queue_.size() == kMostQueued) {
    tier_.metrics().dropped.Increment();
    return;
  }
  queue_.push_back({address, replace});
  ++counts_[address];
  tier_.metrics().backlog.Increment();
  changed_.notify_all();
}

bool WriteBehind::has(const std::string& address) const {
  const std::scoped_lock lock(mutex_);
  return counts_.contains(address);
}

bool WriteBehind::idle() const {
  const std::scoped_lock lock(mutex_);
  return queue_.empty() || !tier_.is_up();
}

void WriteBehind::flush(Deadline deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, deadline.remaining(), [&] { return queue_.empty() || !tier_.is_up(); });
}

void WriteBehind::run(const std::stop_token& stop) {
  const rpc::InterruptScope scope([&] { return stop.stop_requested(); });
  Deadline next_check = Deadline::after(0s);
  for (int refusals = 0; !stop.stop_requested();) {
    if (!tier_.is_up() || next_check.expired()) {
      run_or_report([this] { tier_.check_health(); });
      next_check = Deadline::after(kCheckWhileUp);
    }
    std::vector<TierEntry> entries;
    const std::size_t count = tier_.is_up() ? load(entries) : 0;
    const Status sent = entries.empty() ? Status() : catching([&] { return send(entries); });
    if (!sent) {
      tier_.report_failure(sent.error());
    }
    const bool is_over = sent || ++refusals == kMostRefusals ||
                         (tier_.is_up() && sent.error().code == Code::kPermissionDenied);
    if (is_over) {
      const std::size_t taken = sent ? entries.size() : 0;
      tier_.metrics().sent.Increment(static_cast<double>(taken));
      tier_.metrics().dropped.Increment(static_cast<double>(count - taken));
      retire(count);
      refusals = 0;
    }
    std::unique_lock lock(mutex_);
    changed_.notify_all();
    changed_.wait_for(lock, stop, kCheckWhileDown,
                      [&] { return is_over && tier_.is_up() && !queue_.empty(); });
  }
}

std::size_t WriteBehind::load(std::vector<TierEntry>& entries) {
  std::unique_lock lock(mutex_);
  const std::vector<Queued> front(queue_.begin(),
                                  queue_.begin() + std::min(queue_.size(), kBatchCount));
  lock.unlock();
  std::size_t count = 0;
  for (Bytes size; count < front.size() && size < kBatchSize; ++count) {
    // A batch keeps to one namespace. The upstream grants rights by namespace, and would refuse a
    // whole batch for one entry that this host may not write.
    if (key_at(front[count].address).space != key_at(front[0].address).space) {
      break;
    }
    // If there is no memory to read an entry, it is skipped, and stays on this host alone.
    run_or_report([&] {
      if (auto entry = read_tier_entry(
              store_manager_, {.address = front[count].address, .replace = front[count].replace})) {
        size += Bytes{entry->value.size() + entry->fields.size()};
        entries.push_back(*std::move(entry));
      }
    });
  }
  return count;
}

Status WriteBehind::send(std::span<TierEntry> entries) {
  const trace::Span span("write behind", {}, entries.front().address);
  STOKER_ASSIGN(const std::vector<bool> lost, tier_.store(entries));
  // All hosts must agree on a key's first value. Where the tier already had one, it replaces ours.
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (lost[i]) {
      STOKER_ASSIGN(const std::vector<bool> present, tier_.fetch(entries.subspan(i, 1)));
      entries[i].replace = true;
      STOKER_TRY(present[0] ? store_locally(store_manager_, entries[i]) : Status());
    }
  }
  return {};
}

void WriteBehind::retire(std::size_t count) {
  const std::scoped_lock lock(mutex_);
  for (; count > 0; --count, queue_.pop_front()) {
    if (const auto counted = counts_.find(queue_.front().address); --counted->second == 0) {
      counts_.erase(counted);
    }
  }
  tier_.metrics().backlog.Set(static_cast<double>(queue_.size()));
}

}  // namespace stoker::cache
