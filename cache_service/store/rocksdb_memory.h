#pragma once

#include <cstddef>

/// Keeps `std::bad_alloc` from being thrown inside RocksDB. RocksDB is not exception-safe: it would
/// abort, or leave its other writers waiting for ever. There are two defences. A request that needs
/// much memory tries the allocation before it calls RocksDB, so that it fails alone and safely. If
/// an allocation is refused inside RocksDB all the same, it waits until memory is available.
namespace stoker::cache {

/// Throws `std::bad_alloc` if that many bytes cannot be allocated now. It keeps nothing.
void try_allocating(std::size_t bytes);

/// A handler for `std::set_new_handler`. On RocksDB's own threads and under `inside_rocksdb`, it
/// sleeps briefly so that the allocation is tried again. Anywhere else it throws as usual. After a
/// minute of waiting it throws too, which ends the daemon; the store survives that like any crash.
void wait_for_memory_in_rocksdb();

inline thread_local bool is_inside_rocksdb = false;

/// Runs a call into RocksDB, during which a refused allocation on this thread waits. Calls do not
/// nest.
template <class Call>
auto inside_rocksdb(const Call& call) noexcept {
  is_inside_rocksdb = true;
  auto result = call();
  is_inside_rocksdb = false;
  return result;
}

}  // namespace stoker::cache
