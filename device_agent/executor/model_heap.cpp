#include "device_agent/executor/model_heap.h"

#include <dlfcn.h>
#include <malloc.h>

#include <cstdlib>

namespace stoker::agent {
namespace {

/// The most that glibc takes from the heap.
constexpr int kLargestBlock = 32 << 20;
constexpr int kMostKept = 1 << 30;
/// Freeing less does not make glibc look at the end of the heap.
constexpr std::size_t kNoticedBlock = 64 << 10;

}  // namespace

void keep_scratch() {
  ::mallopt(M_MMAP_THRESHOLD, kLargestBlock);
  ::mallopt(M_TRIM_THRESHOLD, kMostKept);
}

void release_scratch() {
  ::mallopt(M_TRIM_THRESHOLD, 0);
  if (void* const free_buffers = ::dlsym(RTLD_DEFAULT, "mkl_serv_free_buffers")) {
    reinterpret_cast<void (*)()>(free_buffers)();
  }
  // `malloc_trim` passes over the end of a thread's heap, which only a `free` shortens.
  void* volatile block = std::malloc(kNoticedBlock);
  std::free(block);
  ::malloc_trim(0);
  keep_scratch();
}

}  // namespace stoker::agent
