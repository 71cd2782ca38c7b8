#include "services/cli/cache_reports.h"

#include "common/text.h"
#include "services/cli/json.h"

namespace stoker::cli {
namespace {

using Cause = schema::CacheExplain::Cause;
using Difference = schema::CacheExplain::Difference::Reader;
using Miss = schema::CacheExplain::Miss::Reader;

std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void print_json(const Json& json) { fmt::print("{}\n", dump(json, 2)); }

std::string entries(std::uint64_t count) {
  return fmt::format("{} {}", count, count == 1 ? "entry" : "entries");
}

std::string label(std::string_view space, std::string_view name) {
  return printable(fmt::format("{}:{}", space, name));
}

double unix_seconds(std::uint64_t nanos) { return to_seconds(Duration(nanos)); }

std::string age(std::uint64_t nanos) {
  const Duration since = SystemClock().wall().time_since_epoch() - Duration(nanos);
  return since < 1s ? "just now"
                    : to_string(std::chrono::floor<std::chrono::seconds>(since)) + " ago";
}

struct CauseText {
  std::string_view name;
  std::string_view sentence;
};

CauseText text_of(Cause cause) {
  switch (cause) {
    case Cause::DIFFERS:
      return {"differs", ""};
    case Cause::FIRST_OF_KIND:
      return {"first_of_kind", "the cache had no entry of this kind to compare it with"};
    case Cause::NO_FIELDS:
      return {"no_fields", "the lookup did not say what the key was made of"};
    case Cause::EVICTED:
      return {"evicted", "its entry had been evicted; pin it or raise cache.size_cap"};
    case Cause::CLEARED:
      return {"cleared", "its entry had been cleared"};
    case Cause::CORRUPT:
      return {"corrupt", "its entry failed its digest and was removed"};
  }
  return {"unknown", "the daemon is newer than this command"};
}

Json json_of(Miss miss) {
  const cache::KeyView key = cache::read_key(miss.getKey());
  Json differences = Json::array();
  for (const Difference difference : miss.getDifferences()) {
    differences.push_back(
        {{"field", rpc::view(difference.getField())},
         {"wanted", difference.hasWanted() ? Json(rpc::view(difference.getWanted())) : Json()},
         {"stored", difference.hasStored() ? Json(rpc::view(difference.getStored())) : Json()}});
  }
  const std::string_view nearest = rpc::view(miss.getNearest());
  return {{"namespace", key.space},
          {"key", key.name},
          {"time", unix_seconds(miss.getAtNanos())},
          {"cause", text_of(miss.getCause()).name},
          {"nearest", nearest.empty() ? Json() : Json(nearest)},
          {"differences", differences},
          {"more_differences", miss.getMoreDifferences()},
          {"reordered", miss.getReordered()},
          {"partial", miss.getPartial()}};
}

std::string side(bool present, capnp::Data::Reader value) {
  return present ? fmt::format("'{}'", printable(rpc::view(value))) : "absent";
}

void print_text(Miss miss) {
  const cache::KeyView key = cache::read_key(miss.getKey());
  fmt::print("{} missed {}\n", label(key.space, key.name), age(miss.getAtNanos()));
  if (miss.getCause() != Cause::DIFFERS) {
    fmt::print("  {}\n", text_of(miss.getCause()).sentence);
    return;
  }
  fmt::print("  nearest{}: {}\n", miss.getPartial() ? " of those compared" : "",
             printable(rpc::view(miss.getNearest())));
  for (const Difference difference : miss.getDifferences()) {
    fmt::print("  {}: was {}, now {}\n", printable(rpc::view(difference.getField())),
               side(difference.hasStored(), difference.getStored()),
               side(difference.hasWanted(), difference.getWanted()));
  }
  if (miss.getMoreDifferences() > 0) {
    fmt::print("  and {} more\n", miss.getMoreDifferences());
  } else if (miss.getDifferences().size() == 0) {
    fmt::print("  {}\n", miss.getReordered()
                             ? "the fields are the same, in another order"
                             : "the fields are the same, so the key holds something they do not");
  }
}

}  // namespace

void print_stats(schema::CacheStats::Reply::Reader stats, Format format) {
  const std::string_view problem = rpc::view(stats.getProblem());
  if (format == Format::kJson) {
    print_json({{"entries", stats.getEntries()},
                {"pinned", stats.getPinned()},
                {"value_bytes", stats.getValueBytes()},
                {"stored_bytes", stats.getStoredBytes()},
                {"disk_bytes", stats.getDiskBytes()},
                {"size_cap_bytes", stats.getCapBytes()},
                {"hits", stats.getHits()},
                {"misses", stats.getMisses()},
                {"errors", stats.getErrors()},
                {"saved_seconds", stats.getSavedSeconds()},
                {"evictions", stats.getEvictions()},
                {"corrupt_entries", stats.getCorruptEntries()},
                {"store_rebuilds", stats.getRebuilds()},
                {"leases", stats.getLeases()},
                {"lease_waiters", stats.getWaiters()},
                {"problem", problem.empty() ? Json() : Json(problem)}});
    return;
  }
  fmt::print("entries  {}, {} pinned\n", stats.getEntries(), stats.getPinned());
  fmt::print("values   {}, stored in {}\n", Bytes{stats.getValueBytes()},
             Bytes{stats.getStoredBytes()});
  fmt::print("disk     {} of {}\n", Bytes{stats.getDiskBytes()}, Bytes{stats.getCapBytes()});
  fmt::print("leases   {} held, {} waiting\n", stats.getLeases(), stats.getWaiters());
  if (!problem.empty()) {
    fmt::print("problem  {}\n", printable(problem));
  }
  fmt::print("\nSince the daemon started:\n");
  fmt::print("lookups  {} hit, {} missed, {} failed\n", stats.getHits(), stats.getMisses(),
             stats.getErrors());
  fmt::print("saved    {} of building\n", to_string(from_seconds(stats.getSavedSeconds())));
  fmt::print("removed  {} evicted, {} corrupt\n", stats.getEvictions(), stats.getCorruptEntries());
  fmt::print("rebuilds {}\n", stats.getRebuilds());
}

void print_misses(capnp::List<schema::CacheExplain::Miss>::Reader misses, Format format) {
  if (format == Format::kJson) {
    Json list = Json::array();
    for (const Miss miss : misses) {
      list.push_back(json_of(miss));
    }
    print_json({{"misses", list}});
    return;
  }
  if (misses.size() == 0) {
    fmt::print("No such lookup has missed since the daemon started.\n");
  }
  for (const Miss miss : misses) {
    print_text(miss);
  }
}

void print_swept(std::string_view done, const cache::Admin::SweepResult& swept, Format format) {
  if (format == Format::kJson) {
    print_json({{done, swept.entries}});
  } else {
    fmt::print("{} {}\n", done, entries(swept.entries));
  }
}

void print_verified(const cache::Admin::SweepResult& swept, Format format) {
  if (format == Format::kJson) {
    Json damaged = Json::array();
    for (const auto& [space, name] : swept.damaged) {
      damaged.push_back({{"namespace", space}, {"key", name}});
    }
    print_json({{"checked", swept.entries}, {"damaged", damaged}});
    return;
  }
  for (const auto& [space, name] : swept.damaged) {
    fmt::print("{} is damaged, and will be built again\n", label(space, name));
  }
  fmt::print("checked {}, {} damaged\n", entries(swept.entries), swept.damaged.size());
}

void print_exported(const cache::Admin::TransferResult& moved, Format format) {
  if (format == Format::kJson) {
    print_json({{"exported", moved.entries},
                {"value_bytes", moved.size.count},
                {"skipped", moved.skipped}});
    return;
  }
  fmt::print("exported {}, {}\n", entries(moved.entries), moved.size);
  if (moved.skipped > 0) {
    fmt::print("left out {} that went or proved damaged meanwhile\n", entries(moved.skipped));
  }
}

void print_imported(const cache::Admin::TransferResult& moved, Format format) {
  if (format == Format::kJson) {
    print_json({{"imported", moved.entries},
                {"value_bytes", moved.size.count},
                {"skipped", moved.skipped},
                {"evicted", moved.evicted}});
    return;
  }
  fmt::print("imported {}, {}\n", entries(moved.entries), moved.size);
  if (moved.skipped > 0) {
    fmt::print("left out {} for which this cache has another value\n", entries(moved.skipped));
  }
  if (moved.evicted > 0) {
    fmt::print("evicted {} to make room; raise cache.size_cap to keep them all\n",
               entries(moved.evicted));
  }
}

void EntryPrinter::print(schema::CacheList::Entry::Reader entry) {
  const cache::KeyView key = cache::read_key(entry.getKey());
  const bool first = !std::exchange(started_, true);
  if (format_ == Format::kJson) {
    const Json json{{"namespace", key.space},
                    {"key", key.name},
                    {"size", entry.getSize()},
                    {"digest", to_hex(bytes_of(rpc::view(entry.getDigest())))},
                    {"created", unix_seconds(entry.getCreatedNanos())},
                    {"used", unix_seconds(entry.getUsedNanos())},
                    {"build_seconds", static_cast<double>(entry.getCostMillis()) / 1000},
                    {"pinned", entry.getPinned()}};
    fmt::print("{}\n  {}", first ? "{\"entries\": [" : ",", dump(json, -1));
    return;
  }
  constexpr std::string_view kRow = "{:>10}  {:<14}  {:<6}  {:<10}  {}\n";
  if (first) {
    fmt::print(kRow, "SIZE", "USED", "", "NAMESPACE", "KEY");
  }
  fmt::print(kRow, to_string(Bytes{entry.getSize()}), age(entry.getUsedNanos()),
             entry.getPinned() ? "pinned" : "", key.space, printable(key.name));
}

void EntryPrinter::finish() const {
  if (format_ == Format::kJson) {
    fmt::print("{}]}}\n", started_ ? "\n" : "{\"entries\": [");
  }
}

}  // namespace stoker::cli
