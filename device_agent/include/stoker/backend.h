/* The interface between Stoker's device agent and a kind of device. It is C, so a back end can be
 * built with any compiler. A plug-in is a shared object that exports `stoker_backend`.
 *
 * Versions: a back end of another major version is refused. Within one, structures grow only at
 * their end, and whoever fills one in sets `struct_size` to the size that it was compiled with.
 * Touch no member that lies past the other side's `struct_size`; `STOKER_HAS` tells. A member that
 * the other side does not know counts as zero.
 *
 * A back end is loaded twice. The supervisor, which never runs a kernel, lists devices and
 * allocates memory, from one thread. An executor imports that memory and runs one client's
 * kernels, with a thread for each stream. An executor may be killed at any moment, and is replaced
 * after any failed launch, so nothing has to be cleaned up or kept usable after an error.
 */
#ifndef STOKER_BACKEND_H
#define STOKER_BACKEND_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define STOKER_ABI_MAJOR 1
#define STOKER_ABI_MINOR 2

/* Whether a structure that the other side made is new enough to have a member. */
#define STOKER_HAS(pointer, type, member) \
  ((pointer)->struct_size >= offsetof(type, member) + sizeof((pointer)->member))

typedef enum StokerStatus {
  STOKER_OK = 0,
  STOKER_INVALID_ARGUMENT = 1, /* The request was refused, and the device is unharmed. */
  STOKER_OUT_OF_MEMORY = 2,
  STOKER_KERNEL_FAULT = 3, /* A kernel misbehaved. A new process can use the device. */
  STOKER_DEVICE_LOST = 4,  /* No process can use the device. */
  STOKER_UNAVAILABLE = 5   /* There is no driver, or no such device. */
} StokerStatus;

/* A call that fails leaves a sentence here for the user, ended by a zero byte. */
typedef struct StokerError {
  char message[512];
} StokerError;

/* How a client maps the descriptors that `allocate` returns. */
typedef enum StokerMemoryKind {
  STOKER_MEMORY_HOST = 0, /* With mmap. The descriptor is a memfd that allows sealing. */
  STOKER_MEMORY_CUDA = 1  /* With cuMemImportFromShareableHandle. */
} StokerMemoryKind;

/* The device is emulated on the processor by its driver. A client that names several devices gets
 * this one only as a last resort. */
#define STOKER_DEVICE_EMULATED 1u

typedef struct StokerDeviceInfo {
  size_t struct_size;
  char model[128]; /* Devices of one model share their tuning results. */
  char target[32]; /* What the compile pool builds for it, such as "cpu" or "sm_90". */
  uint8_t uuid[16];
  uint32_t memory_kind;    /* A StokerMemoryKind. */
  uint32_t driver_version; /* 0 if there is no driver. */
  uint64_t memory_bytes;
  uint64_t granularity;   /* Every allocation's size is a multiple of this power of two. */
  uint32_t compute_units; /* Cores, multiprocessors or the like. */
  /* All zero if kernels take no grid. */
  uint32_t max_grid[3];
  uint32_t max_block[3];
  uint32_t max_block_threads;
  uint32_t max_shared_bytes;
  /* Since 1.1. */
  uint64_t flags; /* STOKER_DEVICE_... */
} StokerDeviceInfo;

typedef enum StokerParameterKind {
  STOKER_PARAMETER_INTEGER = 0,
  STOKER_PARAMETER_FLOAT = 1,
  STOKER_PARAMETER_POINTER = 2,
  /* Since 1.2, and only for kernels that the pool built. A struct that is passed by value counts as
   * one parameter for each 8 of its bytes: a START, and then a REST for each further word. */
  STOKER_PARAMETER_STRUCT_START = 3,
  STOKER_PARAMETER_STRUCT_REST = 4
} StokerParameterKind;

typedef struct StokerParameter {
  uint32_t kind; /* A StokerParameterKind. */
  uint32_t size; /* In bytes. */
} StokerParameter;

typedef struct StokerKernelSource {
  size_t struct_size;
  int binary_fd; /* A sealed memfd, valid during the call. */
  uint64_t binary_size;
  const char* entry;
  const StokerParameter* parameters;
  uint32_t parameter_count;
} StokerKernelSource;

/* Set in debug mode, where the bytes on each side of a buffer are checked for stray writes after
 * the launch. A device that could drop accesses past an extent should let them reach the rest of
 * the imported memory instead, so that the check sees them. */
#define STOKER_LAUNCH_GUARDED 1u

typedef struct StokerLaunch {
  size_t struct_size;
  /* One word for each parameter, with the value in its low bytes. Integers are extended to 64
   * bits. A pointer is zero, or an address from `import_memory` plus an offset. */
  const uint64_t* arguments;
  const uint64_t* extents; /* For each pointer, the bytes that the kernel may touch. */
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t shared_bytes;
  /* Since 1.1. */
  uint64_t flags; /* STOKER_LAUNCH_... */
} StokerLaunch;

/* Each back end defines these four as it likes. */
typedef struct StokerDevice StokerDevice;
typedef struct StokerMemory StokerMemory;
typedef struct StokerKernel StokerKernel;
typedef struct StokerStream StokerStream;

/* What one kernel allows, which may be less than its device does. It starts as zeros. */
typedef struct StokerKernelLimits {
  size_t struct_size;
  uint32_t max_block_threads;
  uint32_t max_shared_bytes;
  /* Since 1.1. */
  uint32_t block[3]; /* If the binary fixes it. A launch may then leave it out. */
  /* Bit i is set if pointer i must be a multiple of `bound_alignment` from the start of its memory,
   * and have an extent of at most `max_bound_bytes`. */
  uint32_t bound_pointers;
  uint32_t bound_alignment;
  uint64_t max_bound_bytes;
  /* If the binary describes its parameters, their C types, as "const float*, int32_t" or "void".
   * The user then need not, and `StokerKernelSource` may have listed none. */
  char signature[1024];
} StokerKernelLimits;

/* Launches that run one after another, and are likely to come again under the same key with few
 * of their arguments changed. The key is only a hint. */
typedef struct StokerGraph {
  size_t struct_size;
  uint64_t key;
  uint32_t count;
  StokerKernel* const* kernels;
  const StokerLaunch* const* launches;
} StokerGraph;

/* Set this if the kernels cannot make system calls, and the driver must still make its own after
 * `open_device`. Executors then get the agent's whole environment and may use files. They still
 * cannot start programs, reach the network or touch another process. */
#define STOKER_BACKEND_HAS_DRIVER 1u

typedef struct StokerBackend {
  size_t struct_size;
  uint32_t abi_major;
  uint32_t abi_minor;
  const char* name; /* Lower-case letters and digits. Its devices are "NAME:0", "NAME:1"... */
  uint32_t flags;   /* STOKER_BACKEND_... */

  /* In the supervisor. */

  /* Called first. With no devices, fails and says why. */
  StokerStatus (*count_devices)(uint32_t* count, StokerError* error);
  /* Called again after every fault, and while a device is lost, to learn whether it works. */
  StokerStatus (*describe_device)(uint32_t ordinal, StokerDeviceInfo* info, StokerError* error);
  /* The memory lives for as long as any process holds the descriptor or a mapping of it. It must
   * not expose what another client wrote. */
  StokerStatus (*allocate)(uint32_t ordinal, uint64_t size, int* fd, StokerError* error);

  /* In an executor. */

  /* Called once, before the process is confined and before any client waits for it. */
  StokerStatus (*open_device)(uint32_t ordinal, StokerDevice** device, StokerError* error);
  /* `fd` is valid during the call. Addresses just outside the memory should fault. */
  StokerStatus (*import_memory)(StokerDevice* device, int fd, uint64_t size, int read_only,
                                StokerMemory** memory, uint64_t* address, StokerError* error);
  void (*release_memory)(StokerDevice* device, StokerMemory* memory);
  /* These two copy between the host and an imported address, and return when that is done. */
  StokerStatus (*write_memory)(StokerDevice* device, uint64_t address, const void* from,
                               uint64_t size, StokerError* error);
  StokerStatus (*read_memory)(StokerDevice* device, uint64_t address, void* to, uint64_t size,
                              StokerError* error);
  /* If this returns STOKER_INVALID_ARGUMENT, only the load fails. Any other failure of an
   * executor's call ends the executor. */
  StokerStatus (*load_kernel)(StokerDevice* device, const StokerKernelSource* source,
                              StokerKernel** kernel, StokerError* error);
  void (*unload_kernel)(StokerDevice* device, StokerKernel* kernel);
  /* Called on the only thread that will use the stream. Streams last as long as the process. */
  StokerStatus (*create_stream)(StokerDevice* device, StokerStream** stream, StokerError* error);
  /* Runs the kernel after the stream's earlier launches. May return before or after it ends. */
  StokerStatus (*launch)(StokerStream* stream, StokerKernel* kernel, const StokerLaunch* launch,
                         StokerError* error);
  /* Without waiting, counts the stream's launches that have not ended, or whose writes other
   * processes cannot see yet. There are never more than 1,024. */
  StokerStatus (*poll_stream)(StokerStream* stream, uint32_t* unfinished, StokerError* error);

  /* In an executor, and optional: each may be null. */

  /* Gives a kernel's own limits. The client refuses a launch that passes them. */
  void (*describe_kernel)(StokerKernel* kernel, StokerKernelLimits* limits);
  /* Queues a timestamp, which counts as a launch. The `poll_stream` that finds it ended stores the
   * time at which the device reached it, by one clock for all streams. Without this function, the
   * executor waits for the stream and reads the host's clock. */
  StokerStatus (*mark_time)(StokerStream* stream, int64_t* nanoseconds, StokerError* error);
  /* Does what `launch` on each node would, and counts as that many. */
  StokerStatus (*launch_graph)(StokerStream* stream, const StokerGraph* graph, StokerError* error);
} StokerBackend;

/* What a plug-in exports. The table stays valid for the life of the process. */
__attribute__((visibility("default"))) const StokerBackend* stoker_backend(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */

#endif
