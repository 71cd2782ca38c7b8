#pragma once

#include "common/clock.h"

/// A model allocates its intermediate tensors on the heap. The executor keeps that memory from one
/// call to the next, which spares each call its page faults, and returns it to the system when the
/// model is idle.
namespace stoker::agent {

/// How long a stream must be idle before the memory is returned.
inline constexpr Duration kHeapKeptFor = 1s;

/// Tells glibc to keep freed memory in the heap. It applies to the whole process.
void keep_freed_heap();
/// Returns the freed memory to the system. Call it on the thread that ran the model, since glibc
/// keeps a heap for each thread, and only while no model is running.
void release_freed_heap();

}  // namespace stoker::agent
