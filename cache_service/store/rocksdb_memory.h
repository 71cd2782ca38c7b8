#pragma once

#include <cstddef>

/// RocksDB cannot be left by an exception: it aborts, or keeps its other writers waiting for ever.
/// So a request tries a large allocation before it enters RocksDB, and fails there if memory is
/// short. An allocation that is refused inside RocksDB all the same waits for memory.
namespace stoker::cache {

/// Throws `std::bad_alloc` if that many bytes cannot be had now.
void try_allocating(std::size_t bytes);

/// For `std::set_new_handler`. It waits on RocksDB's own threads and in `inside_rocksdb`, and
/// throws elsewhere. After a minute it gives up, which ends the daemon: the store loses nothing by
/// that.
void wait_for_memory_in_rocksdb();

inline thread_local bool is_inside_rocksdb = false;

template <class Call>
auto inside_rocksdb(const Call& call) noexcept {
  is_inside_rocksdb = true;
  auto result = call();
  is_inside_rocksdb = false;
  return result;
}

}  // namespace stoker::cache
