#include "services/client/cache/admin.h"

#include "common/random.h"
#include "services/client/cache/export_bundle.h"
#include "services/stack/connect.h"

namespace stoker::cache {
namespace {

constexpr Duration kTimeout = 60s;
/// The deadline for work that grows with the store. A daemon that hangs is still noticed much
/// sooner, because it stops answering the channel's pings.
constexpr Duration kLongWork = std::chrono::hours(6);

void write_selection(const Admin::Selection& selection, std::string_view cursor,
                     schema::CacheSelection::Builder out) {
  out.setSpace(rpc::data(selection.space));
  out.setPrefix(rpc::data(selection.prefix));
  out.setCursor(rpc::data(cursor));
}

/// A bundle must be a regular file. An import reads it twice, which a pipe does not allow, and an
/// export renames a file onto the path, which would replace a device.
Status check_plain(const Path& path) {
  std::error_code ignored;
  const auto existing = std::filesystem::status(path, ignored);
  if (std::filesystem::exists(existing) && !std::filesystem::is_regular_file(existing)) {
    return fail(Code::kInvalidArgument, "{} is not a plain file, which a bundle must be", path);
  }
  return {};
}

/// Adds a page of listed entries to the bundle, fetching their values a bounded amount at a time.
Status copy_page(Connection& connection, Admin::Entries entries, BundleWriter& bundle,
                 Admin::TransferResult& moved) {
  for (unsigned first = 0; first < entries.size();) {
    std::vector<KeyView> keys;
    Bytes size;
    for (unsigned i = first; i < entries.size() && size < TransferBuffers::kKeptSize; ++i) {
      const KeyView key = read_key(entries[i].getKey());
      keys.push_back({key.space, key.name});
      size += Bytes{entries[i].getSize()};
    }
    for (const Lookup& lookup : fetch(connection, keys, Counting::NONE)) {
      const auto entry = entries[first++];
      if (lookup.error) {
        return *lookup.error;
      }
      if (!lookup.hit()) {
        ++moved.skipped;
        continue;
      }
      STOKER_TRY(bundle.add({.key = read_key(entry.getKey()),
                             .value = lookup.value,
                             .pin = entry.getPinned(),
                             .cost = lookup.cost}));
      ++moved.entries;
      moved.size += Bytes{lookup.value.size()};
    }
  }
  return {};
}

}  // namespace

Result<Admin> Admin::open(const Stack& stack, Progress progress) {
  STOKER_ASSIGN(const auto channel, channel_options(stack, Daemon::kCache));
  return Admin(std::make_unique<Connection>(channel, kTimeout, Connection::Guard::kNone),
               std::move(progress));
}

Result<rpc::Reply<schema::CacheStats>> Admin::stats() {
  rpc::Request<schema::CacheStats> request;
  return connection_->call<schema::CacheStats>(request);
}

Result<rpc::Reply<schema::CacheExplain>> Admin::explain(const Selection& selection,
                                                        std::uint32_t limit) {
  rpc::Request<schema::CacheExplain> request;
  write_selection(selection, {}, request->initSelection());
  request->setLimit(limit);
  return connection_->call<schema::CacheExplain>(request, kLongWork);
}

Status Admin::list(const Selection& selection, bool with_fields,
                   const std::function<Status(Entries)>& visit) {
  std::string cursor;
  do {
    rpc::Request<schema::CacheList> request;
    write_selection(selection, cursor, request->initSelection());
    request->setWithFields(with_fields);
    STOKER_ASSIGN(const auto page, connection_->call<schema::CacheList>(request));
    STOKER_TRY(visit(page->getEntries()));
    cursor = rpc::view(page->getNext());
  } while (!cursor.empty());
  return {};
}

Result<Admin::SweepResult> Admin::sweep(const Selection& selection, Action action) {
  SweepResult swept;
  std::string cursor;
  do {
    rpc::Request<schema::CacheSweep> request;
    write_selection(selection, cursor, request->initSelection());
    request->setAction(action);
    STOKER_ASSIGN(const auto page, connection_->call<schema::CacheSweep>(request, kLongWork));
    swept.entries += page->getEntries();
    for (const auto damaged : page->getDamaged()) {
      const KeyView key = read_key(damaged);
      swept.damaged.emplace_back(key.space, key.name);
    }
    cursor = rpc::view(page->getNext());
    progress_("working", swept.entries);
  } while (!cursor.empty());

  if (action == Action::PIN || action == Action::UNPIN) {
    STOKER_TRY(sync(false));
  } else if (action != Action::VERIFY && swept.entries > 0) {
    progress_("freeing disk", swept.entries);
    STOKER_TRY(sync(true));
  }
  return swept;
}

Result<Admin::TransferResult> Admin::export_to(FileSystem& files, const Path& path,
                                               const Selection& selection) {
  STOKER_TRY(check_plain(path));
  const Path folder = path.has_parent_path() ? path.parent_path() : ".";
  const Path partial = folder / fmt::format(".stoker-export-{}", random_hex(6));
  auto moved = [&]() -> Result<TransferResult> {
    STOKER_ASSIGN(const auto file, files.open(partial, OpenMode::kCreateNew, Caching::kBuffered));
    STOKER_ASSIGN(const TransferResult written, write_bundle(*file, selection));
    STOKER_TRY(files.rename(partial, path));
    STOKER_TRY(files.sync_directory(folder));
    return written;
  }();
  if (!moved) {
    (void)files.remove(partial);
    return within(fmt::format("cannot export to {}", path), moved.error());
  }
  return moved;
}

Result<Admin::TransferResult> Admin::write_bundle(File& file, const Selection& selection) {
  BundleWriter bundle(file);
  TransferResult moved;
  STOKER_TRY(list(selection, true, [&](Entries entries) {
    progress_("exporting", moved.entries);
    return copy_page(*connection_, entries, bundle, moved);
  }));
  STOKER_TRY(bundle.finish());
  return moved;
}

Result<Admin::TransferResult> Admin::import_from(FileSystem& files, const Path& path,
                                                 std::string_view space) {
  STOKER_TRY(check_plain(path));
  STOKER_ASSIGN(const auto file, files.open(path, OpenMode::kRead, Caching::kBuffered));
  std::uint64_t total = 0;
  STOKER_TRY(read_bundle(*file, path, [&](std::span<const PutItem> entries) {
    progress_("checking", total += entries.size());
    return Status();
  }));

  STOKER_ASSIGN(const auto before, stats());
  TransferResult moved;
  const Status stored = read_bundle(*file, path, [&](std::span<const PutItem> entries) -> Status {
    std::vector<PutItem> put_items(entries.begin(), entries.end());
    for (PutItem& item : put_items) {
      item.key.space = space.empty() ? item.key.space : space;
    }
    auto outcomes = upload(*connection_, put_items);
    // The daemon refuses values while compaction is behind. Wait for a compaction, and try once
    // more.
    if (!outcomes && outcomes.error().code == Code::kOverloaded) {
      STOKER_TRY(sync(true));
      outcomes = upload(*connection_, put_items);
    }
    STOKER_TRY(outcomes);
    for (std::size_t i = 0; i < put_items.size(); ++i) {
      if ((*outcomes)[i] == PutOutcome::LOST) {
        ++moved.skipped;
      } else {
        ++moved.entries;
        moved.size += Bytes{put_items[i].value.size()};
      }
    }
    progress_("importing", moved.entries);
    return {};
  });
  if (!stored) {
    return within(fmt::format("the import stopped after {} of {} entries, and may be run again",
                              moved.entries + moved.skipped, total),
                  stored.error());
  }
  STOKER_TRY(sync(false));
  STOKER_ASSIGN(const auto after, stats());
  moved.evicted = after->getEvictions() - std::min(before->getEvictions(), after->getEvictions());
  return moved;
}

Status Admin::sync(bool reclaim) {
  rpc::Request<schema::CacheSync> request;
  request->setReclaim(reclaim);
  STOKER_TRY(connection_->call<schema::CacheSync>(request, kLongWork));
  return {};
}

}  // namespace stoker::cache
