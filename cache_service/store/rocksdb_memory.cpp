#include "cache_service/store/rocksdb_memory.h"

#include <pthread.h>

#include <array>
#include <new>
#include <thread>

#include "common/clock.h"

namespace stoker::cache {
namespace {

constexpr Duration kPause = 50ms;
constexpr Duration kLongestWait = 1min;
/// Refusals that are further apart than this belong to separate shortages.
constexpr Duration kLongestGap = 1s;

bool is_rocksdbs_thread() {
  std::array<char, 16> name{};
  ::pthread_getname_np(::pthread_self(), name.data(), name.size());
  return std::string_view(name.data()).starts_with("rocksdb:");
}

}  // namespace

void try_allocating(std::size_t bytes) {
  // Without `volatile`, the compiler would optimise the unused allocation away.
  void* volatile held = ::operator new(bytes);
  ::operator delete(held);
}

void wait_for_memory_in_rocksdb() {
  thread_local Deadline gives_up = Deadline::never();
  thread_local Deadline shortage_ends = Deadline::after(0s);
  if (shortage_ends.expired()) {
    gives_up = Deadline::after(kLongestWait);
  }
  if ((!is_inside_rocksdb && !is_rocksdbs_thread()) || gives_up.expired()) {
    throw std::bad_alloc();
  }
  std::this_thread::sleep_for(kPause);
  shortage_ends = Deadline::after(kLongestGap);
}

}  // namespace stoker::cache
