#include "device_agent/executor/model_heap.h"

#include <dlfcn.h>
#include <malloc.h>

#include <cstdlib>

namespace stoker::agent {
namespace {

/// The largest mmap threshold that glibc accepts. Larger blocks always get a mapping of their own.
constexpr int kLargestBlock = 32 << 20;
constexpr int kMostKept = 1 << 30;
/// glibc considers trimming a heap only after a block at least this large is freed.
constexpr std::size_t kNoticedBlock = 64 << 10;

}  // namespace

void keep_freed_heap() {
  ::mallopt(M_MMAP_THRESHOLD, kLargestBlock);
  ::mallopt(M_TRIM_THRESHOLD, kMostKept);
}

void release_freed_heap() {
  ::mallopt(M_TRIM_THRESHOLD, 0);
  if (void* const free_buffers = ::dlsym(RTLD_DEFAULT, "mkl_serv_free_buffers")) {
    reinterpret_cast<void (*)()>(free_buffers)();
  }
  // `malloc_trim` does not shorten the heap of any thread but the main one. Only `free` does, so
  // allocate a block just to free it.
  void* volatile block = std::malloc(kNoticedBlock);
  std::free(block);
  ::malloc_trim(0);
  keep_freed_heap();
}

}  // namespace stoker::agent
