#pragma once

#include <cstdint>
#include <string_view>

#include "services/client/cache/admin.h"

/// What `stoker cache` prints on standard output, for people or as JSON.
namespace stoker::cli {

enum class Format : std::uint8_t { kText, kJson };

void print_stats(schema::CacheStats::Reply::Reader stats, Format format);
void print_misses(capnp::List<schema::CacheExplain::Miss>::Reader misses, Format format);
/// Prints how many entries a sweep acted on. `done` is the verb, such as "pinned" or "cleared".
void print_swept(std::string_view done, const cache::Admin::SweepResult& swept, Format format);
void print_verified(const cache::Admin::SweepResult& swept, Format format);
void print_exported(const cache::Admin::TransferResult& moved, Format format);
void print_imported(const cache::Admin::TransferResult& moved, Format format);

/// Prints entries as they come, since there may be millions.
class EntryPrinter {
 public:
  explicit EntryPrinter(Format format) : format_(format) {}
  void print(schema::CacheList::Entry::Reader entry);
  void finish() const;

 private:
  Format format_;
  bool started_ = false;
};

}  // namespace stoker::cli
