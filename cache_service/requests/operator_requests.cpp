#include <algorithm>

#include "cache_service/requests/explainer.h"
#include "cache_service/requests/requests.h"

namespace stoker::cache {
namespace {

using Action = schema::CacheSweep::Action;
using Cause = schema::CacheExplain::Cause;

constexpr Bytes kMostListedFields = mebibytes(16);
constexpr std::size_t kMostDifferences = 32;
/// How many of a wipe's removals go into the miss log, which would forget any more.
constexpr std::size_t kMostNotedOfWipe = 32768;

Result<Selection> selection_of(schema::CacheSelection::Reader wire) {
  const Selection selection{rpc::view(wire.getSpace()), rpc::view(wire.getPrefix())};
  if (!selection.space.empty()) {
    STOKER_TRY(check_namespace(selection.space));
  }
  return selection;
}

std::uint64_t count_of(const host::Counter& counter) {
  return static_cast<std::uint64_t>(counter.Value());
}

/// If a clear would remove every entry, does it by deleting the store's files, which is faster and
/// works on a full disk. Returns how many entries there were, or nothing if some have to stay.
Result<std::optional<std::uint64_t>> wipe_if_all(const RequestContext& context,
                                                 const Selection& selection, Action action) {
  if (!selection.space.empty() || !selection.prefix.empty()) {
    return std::nullopt;
  }
  Totals totals;
  if (const auto store = context.store_manager.read()) {
    totals = (*store)->totals();
    if (action == Action::CLEAR && totals.pinned > 0) {
      return std::nullopt;
    }
    // An error in this scan is ignored, since a store that cannot be read should still be wiped.
    std::size_t noted = 0;
    (void)(*store)->scan("", [&](std::string_view address, const Entry& /*entry*/) {
      context.misses.note_removal(address, Removal::kCleared);
      return ++noted < kMostNotedOfWipe;
    });
  }
  STOKER_TRY(context.store_manager.wipe());
  return totals.entries;
}

/// Applies the action to one entry, and returns whether the reply should count that entry.
Result<bool> apply(Store& store, Action action, const std::string& address,
                   std::vector<std::string>& damaged) {
  switch (action) {
    case Action::VERIFY: {
      STOKER_ASSIGN(
          const auto found,
          store.get(address, Bytes{kMaxValueSize}, [](std::string_view) {}, Store::Check::kDigest));
      if (found.state == Store::Found::State::kCorrupt) {
        damaged.push_back(address);
      }
      return found.state != Store::Found::State::kMissing;
    }
    case Action::PIN:
    case Action::UNPIN:
      STOKER_TRY(store.set_pinned(address, action == Action::PIN));
      return true;
    case Action::CLEAR:
    case Action::CLEAR_PINNED_TOO:
      return store.remove(address, action == Action::CLEAR_PINNED_TOO);
  }
  return fail(Code::kUnsupported, "this stoker-cache is too old for that command; restart it");
}

Cause cause_of(Removal removal) {
  if (removal == Removal::kEvicted) {
    return Cause::EVICTED;
  }
  return removal == Removal::kCleared ? Cause::CLEARED : Cause::CORRUPT;
}

void describe(const Explanation& explanation, schema::CacheExplain::Miss::Builder out) {
  out.setCause(explanation.nearest.empty() ? Cause::FIRST_OF_KIND : Cause::DIFFERS);
  out.setNearest(rpc::data(explanation.nearest));
  out.setReordered(explanation.reordered);
  out.setPartial(explanation.partial);
  const std::size_t shown = std::min(explanation.differences.size(), kMostDifferences);
  out.setMoreDifferences(static_cast<std::uint32_t>(explanation.differences.size() - shown));
  auto differences = out.initDifferences(static_cast<unsigned>(shown));
  for (unsigned i = 0; i < shown; ++i) {
    const Difference& difference = explanation.differences[i];
    differences[i].setField(rpc::data(difference.field));
    if (difference.wanted) {
      differences[i].setWanted(rpc::data(*difference.wanted));
    }
    if (difference.stored) {
      differences[i].setStored(rpc::data(*difference.stored));
    }
  }
}

}  // namespace

ReplyOrError<schema::CacheStats> serve(const RequestContext& context,
                                       const rpc::Call<schema::CacheStats>& /*call*/) {
  rpc::Call<schema::CacheStats>::Reply reply;
  if (const auto store = context.store_manager.read()) {
    const Totals totals = (*store)->totals();
    reply->setEntries(totals.entries);
    reply->setPinned(totals.pinned);
    reply->setValueBytes(totals.value_size.count);
    reply->setStoredBytes(totals.stored_size.count);
  }
  const CacheMetrics& metrics = context.metrics;
  reply->setDiskBytes(context.store_manager.disk_usage().count);
  reply->setCapBytes(context.store_manager.size_cap().count);
  reply->setHits(count_of(metrics.hits));
  reply->setMisses(count_of(metrics.misses));
  reply->setErrors(count_of(metrics.errors));
  reply->setEvictions(count_of(metrics.evictions));
  reply->setCorruptEntries(count_of(metrics.corrupt_entries));
  reply->setRebuilds(count_of(metrics.rebuilds));
  reply->setLeases(static_cast<std::uint64_t>(metrics.leases.Value()));
  reply->setWaiters(static_cast<std::uint64_t>(metrics.waiters.Value()));
  reply->setSavedSeconds(metrics.saved_seconds.Value());
  if (const Status health = context.store_manager.health(); !health) {
    reply->setProblem(health.error().message);
  } else if (context.store_manager.rebuilding()) {
    reply->setProblem("entries of a damaged store are being brought back");
  }
  return reply;
}

ReplyOrError<schema::CacheList> serve(const RequestContext& context,
                                      const rpc::Call<schema::CacheList>& call) {
  const auto wire = call.request().getSelection();
  STOKER_ASSIGN(const Selection selection, selection_of(wire));
  STOKER_ASSIGN(const auto store, context.store_manager.read());
  STOKER_ASSIGN(Page page, read_page(*store, selection, rpc::view(wire.getCursor())));

  std::vector<std::string> fields;
  Bytes fields_size;
  for (const auto& [address, entry] : page.entries) {
    if (fields_size > kMostListedFields) {
      page.next = address;
      break;
    }
    fields.emplace_back();
    if (call.request().getWithFields() && entry.fields_size > Bytes{}) {
      STOKER_ASSIGN(fields.back(), store->fields(address));
      fields_size += Bytes{fields.back().size()};
    }
  }

  rpc::Call<schema::CacheList>::Reply reply;
  reply->setNext(rpc::data(page.next));
  auto entries = reply->initEntries(static_cast<unsigned>(fields.size()));
  for (unsigned i = 0; i < entries.size(); ++i) {
    const auto& [address, entry] = page.entries[i];
    KeyView key = key_at(address);
    key.fields = fields[i];
    write_key(key, entries[i].initKey());
    entries[i].setSize(entry.size.count);
    entries[i].setDigest(rpc::data(entry.digest.bytes));
    entries[i].setCreatedNanos(entry.created);
    entries[i].setUsedNanos(entry.used);
    entries[i].setCostMillis(static_cast<std::uint64_t>(entry.cost.count()));
    entries[i].setPinned(entry.pinned);
  }
  return reply;
}

ReplyOrError<schema::CacheSweep> serve(const RequestContext& context,
                                       const rpc::Call<schema::CacheSweep>& call) {
  const auto wire = call.request().getSelection();
  const Action action = call.request().getAction();
  STOKER_ASSIGN(const Selection selection, selection_of(wire));
  rpc::Call<schema::CacheSweep>::Reply reply;

  if (action != Action::VERIFY && context.store_manager.rebuilding()) {
    return fail(Code::kOverloaded,
                "entries of a damaged store are still being brought back; try again shortly");
  }
  if (action == Action::CLEAR || action == Action::CLEAR_PINNED_TOO) {
    STOKER_ASSIGN(const auto wiped, wipe_if_all(context, selection, action));
    if (wiped) {
      reply->setEntries(*wiped);
      return reply;
    }
  }

  STOKER_ASSIGN(const auto store, action == Action::VERIFY ? context.store_manager.read()
                                                           : context.store_manager.write());
  STOKER_ASSIGN(const Page page, read_page(*store, selection, rpc::view(wire.getCursor())));
  std::uint64_t count = 0;
  std::vector<std::string> damaged;
  for (const auto& [address, entry] : page.entries) {
    STOKER_ASSIGN(const bool counts, apply(*store, action, address, damaged));
    count += counts ? 1 : 0;
  }
  if (action == Action::VERIFY && page.next.empty()) {
    STOKER_TRY(store->database().check());
  }

  reply->setEntries(count);
  reply->setNext(rpc::data(page.next));
  auto keys = reply->initDamaged(static_cast<unsigned>(damaged.size()));
  for (unsigned i = 0; i < keys.size(); ++i) {
    write_key(key_at(damaged[i]), keys[i]);
  }
  return reply;
}

ReplyOrError<schema::CacheSync> serve(const RequestContext& context,
                                      const rpc::Call<schema::CacheSync>& call) {
  STOKER_ASSIGN(const auto store, context.store_manager.write());
  STOKER_TRY(store->database().sync());
  if (call.request().getReclaim()) {
    STOKER_TRY(store->reclaim());
  }
  return rpc::Call<schema::CacheSync>::Reply{};
}

ReplyOrError<schema::CacheExplain> serve(const RequestContext& context,
                                         const rpc::Call<schema::CacheExplain>& call) {
  STOKER_ASSIGN(const Selection selection, selection_of(call.request().getSelection()));
  const std::vector<Miss> misses = context.misses.recent(selection, call.request().getLimit());
  STOKER_ASSIGN(const auto store, context.store_manager.read());
  Explainer explainer(*store);

  rpc::Call<schema::CacheExplain>::Reply reply;
  auto out = reply->initMisses(static_cast<unsigned>(misses.size()));
  for (unsigned i = 0; i < out.size(); ++i) {
    const Miss& miss = misses[i];
    write_key(key_at(miss.address), out[i].initKey());
    out[i].setAtNanos(static_cast<std::uint64_t>(Duration(miss.at.time_since_epoch()).count()));
    if (miss.removal) {
      out[i].setCause(cause_of(*miss.removal));
    } else if (miss.fields.empty()) {
      out[i].setCause(Cause::NO_FIELDS);
    } else {
      STOKER_ASSIGN(const Explanation explanation, explainer.explain(miss));
      describe(explanation, out[i]);
    }
  }
  return reply;
}

}  // namespace stoker::cache
