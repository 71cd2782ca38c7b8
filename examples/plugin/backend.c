/* The smallest back end that passes the conformance suite. Its "device" is the processor: memory is
 * a memfd, and a kernel is a function of a shared object that takes the launch's argument words. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <stoker/backend.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct StokerMemory {
  char* reserved;
  size_t bytes;
};

struct StokerKernel {
  int binary;
  void* library;
  void (*function)(const uint64_t* arguments);
};

static StokerStatus fail(StokerStatus status, StokerError* error, const char* reason) {
  snprintf(error->message, sizeof error->message, "%s", reason);
  return status;
}

/* The agent's supervisor calls the functions from here on. */

static StokerStatus count_devices(uint32_t* count, StokerError* error) {
  *count = 1;
  return STOKER_OK;
}

/* Sets one member at a time, since an older agent's structure may be shorter than this one. */
static StokerStatus describe_device(uint32_t ordinal, StokerDeviceInfo* info, StokerError* error) {
  strcpy(info->model, "Demonstration device");
  strcpy(info->target, "demo");
  memcpy(info->uuid, "one per device..", sizeof info->uuid);
  info->memory_kind = STOKER_MEMORY_HOST;
  info->memory_bytes = 1 << 30;
  info->granularity = getpagesize();
  info->compute_units = 1;
  return STOKER_OK;
}

static StokerStatus allocate(uint32_t ordinal, uint64_t size, int* fd, StokerError* error) {
  *fd = memfd_create("demo", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (*fd >= 0 && ftruncate(*fd, size) == 0 &&
      fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    return STOKER_OK;
  }
  const int cause = errno;
  close(*fd);
  return fail(STOKER_OUT_OF_MEMORY, error, strerror(cause));
}

/* An executor calls the rest. It is replaced if any of them fails, except `load_kernel`. */

static StokerStatus open_device(uint32_t ordinal, StokerDevice** device, StokerError* error) {
  *device = NULL;
  return STOKER_OK;
}

static StokerStatus import_memory(StokerDevice* device, int fd, uint64_t size, int read_only,
                                  StokerMemory** memory, uint64_t* address, StokerError* error) {
  /* An inaccessible page on each side turns an overrun into a fault. */
  const size_t page = getpagesize();
  const size_t bytes = size + 2 * page;
  char* reserved = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED ||
      mmap(reserved + page, size, read_only ? PROT_READ : PROT_READ | PROT_WRITE,
           MAP_FIXED | (read_only ? MAP_PRIVATE : MAP_SHARED), fd, 0) == MAP_FAILED ||
      (*memory = malloc(sizeof **memory)) == NULL) {
    return fail(STOKER_OUT_OF_MEMORY, error, strerror(errno));
  }
  **memory = (StokerMemory){reserved, bytes};
  *address = (uint64_t)(reserved + page);
  return STOKER_OK;
}

static void release_memory(StokerDevice* device, StokerMemory* memory) {
  munmap(memory->reserved, memory->bytes);
  free(memory);
}

static StokerStatus write_memory(StokerDevice* device, uint64_t address, const void* from,
                                 uint64_t size, StokerError* error) {
  memcpy((void*)address, from, size);
  return STOKER_OK;
}

static StokerStatus read_memory(StokerDevice* device, uint64_t address, void* to, uint64_t size,
                                StokerError* error) {
  memcpy(to, (const void*)address, size);
  return STOKER_OK;
}

static void unload_kernel(StokerDevice* device, StokerKernel* kernel) {
  if (kernel->library != NULL) {
    dlclose(kernel->library);
  }
  close(kernel->binary);
  free(kernel);
}

static StokerStatus load_kernel(StokerDevice* device, const StokerKernelSource* source,
                                StokerKernel** loaded, StokerError* error) {
  StokerKernel* kernel = calloc(1, sizeof *kernel);
  if (kernel == NULL) {
    return fail(STOKER_OUT_OF_MEMORY, error, strerror(errno));
  }
  /* The loader knows a library by its path, which has this descriptor's number in it. The
   * descriptor stays open, so that no other kernel gets the same path. */
  kernel->binary = fcntl(source->binary_fd, F_DUPFD_CLOEXEC, 0);
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", kernel->binary);
  if ((kernel->library = dlopen(path, RTLD_NOW)) == NULL ||
      (kernel->function = dlsym(kernel->library, source->entry)) == NULL) {
    fail(STOKER_INVALID_ARGUMENT, error, dlerror());
    unload_kernel(device, kernel);
    return STOKER_INVALID_ARGUMENT;
  }
  *loaded = kernel;
  return STOKER_OK;
}

static StokerStatus create_stream(StokerDevice* device, StokerStream** stream, StokerError* error) {
  *stream = NULL;
  return STOKER_OK;
}

/* Each stream has its own thread, so this may block. A real device would queue the launch... */
static StokerStatus launch(StokerStream* stream, StokerKernel* kernel, const StokerLaunch* launch,
                           StokerError* error) {
  kernel->function(launch->arguments);
  return STOKER_OK;
}

/* ...and count here those that it has not finished. */
static StokerStatus poll_stream(StokerStream* stream, uint32_t* unfinished, StokerError* error) {
  *unfinished = 0;
  return STOKER_OK;
}

const StokerBackend* stoker_backend(void) {
  static const StokerBackend backend = {.struct_size = sizeof backend,
                                        .abi_major = STOKER_ABI_MAJOR,
                                        .abi_minor = STOKER_ABI_MINOR,
                                        .name = "demo",
                                        .count_devices = count_devices,
                                        .describe_device = describe_device,
                                        .allocate = allocate,
                                        .open_device = open_device,
                                        .import_memory = import_memory,
                                        .release_memory = release_memory,
                                        .write_memory = write_memory,
                                        .read_memory = read_memory,
                                        .load_kernel = load_kernel,
                                        .unload_kernel = unload_kernel,
                                        .create_stream = create_stream,
                                        .launch = launch,
                                        .poll_stream = poll_stream};
  return &backend;
}
