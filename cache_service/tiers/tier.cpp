#include "cache_service/tiers/tier.h"

#include "services/host/log.h"

namespace stoker::cache {
namespace {

host::Counter& lookups(host::Metrics& metrics, const std::string& tier, const char* result) {
  return metrics.counter("stoker_cache_tier_lookups_total",
                         "Keys missed here and looked for in a tier behind.",
                         {{"tier", tier}, {"result", result}});
}

host::Counter& writes(host::Metrics& metrics, const std::string& tier, const char* result) {
  return metrics.counter("stoker_cache_tier_writes_total", "New values passed on to a tier behind.",
                         {{"tier", tier}, {"result", result}});
}

}  // namespace

PutItem TierEntry::as_put_item() const {
  KeyView key = key_at(address);
  key.fields = fields;
  return {.key = key, .value = value, .replace = replace, .cost = cost};
}

Status store_locally(StoreManager& store_manager, const TierEntry& entry) {
  STOKER_TRY(store_manager.put(entry.as_put_item()));
  return {};
}

TierMetrics::TierMetrics(host::Metrics& metrics, const std::string& tier)
    : down(metrics.gauge("stoker_cache_tier_down", "1 while a configured tier cannot be used.",
                         {{"tier", tier}})),
      backlog(metrics.gauge("stoker_cache_tier_backlog", "New values that wait to be passed on.",
                            {{"tier", tier}})),
      hits(lookups(metrics, tier, "hit")),
      misses(lookups(metrics, tier, "miss")),
      errors(lookups(metrics, tier, "error")),
      sent(writes(metrics, tier, "sent")),
      dropped(writes(metrics, tier, "dropped")) {}

void Tier::report_failure(const Error& error) {
  if (error.code == Code::kTimeout || error.code == Code::kUnavailable) {
    set_health(error);
  } else if (error.code != Code::kCancelled) {
    check_health();
    if (is_up() && !has_refused_.exchange(true)) {
      log::warning("{} refused a request (later ones are only counted): {}", name_, error.message);
    }
  }
}

void Tier::set_health(const Status& state) {
  if (!state && state.error().code == Code::kCancelled) {
    return;
  }
  metrics_.down.Set(state ? 0 : 1);
  up_ = state.ok();
  const auto error_code = state ? std::nullopt : std::optional(state.error().code);
  if (const std::scoped_lock lock(mutex_); std::exchange(last_error_, error_code) == error_code) {
    return;
  }
  if (state) {
    log::info("{} is back", name_);
  } else {
    log::warning("going on without {}: {}", name_, state.error().message);
  }
}

}  // namespace stoker::cache
