// The CPU back end. Its memory is memfds, a kernel is a function in a shared object, and a launch
// is a plain call on the stream's own thread.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <fstream>
#include <vector>

#include "common/digest.h"
#include "common/fd.h"
#include "common/resources.h"
#include "common/text.h"
#include "device_agent/backends/backend.h"
#include "device_agent/backends/cpu/native_call.h"

namespace stoker::agent {
namespace {

/// The inaccessible address space on each side of a mapping, which makes a nearby stray access
/// fault instead of reaching another segment.
constexpr uint64_t kGuardBytes = mebibytes(2).count;

struct Mapping {
  std::byte* start;
  uint64_t bytes;
};

struct Module {
  /// The dynamic loader identifies a library by its path, which here is /proc/self/fd/N. The
  /// descriptor stays open while the library is loaded, so that no other kernel gets that path.
  Fd binary;
  std::string path;
  void* library = nullptr;
  void* function = nullptr;
  /// If it is not null, this calls `function` with the arguments in a launch's words.
  void (*call)(void* function, const uint64_t* words) = nullptr;
  std::vector<StokerParameter> parameters;
  /// If the kernel uses OpenMP, this runs a function on each of the calling thread's team.
  void (*on_team)(void (*function)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  /// Whether it may leave the team's threads in another floating-point mode than the caller's.
  bool may_set_team_mode = false;

  ~Module() {
    if (library == nullptr) {
      return;
    }
    ::dlclose(library);
    if (::dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) {
      // The library could not be unloaded, as happens with some C++ code. Leak the descriptor, or a
      // later kernel would reuse the path and be given this one's code.
      binary.release();
    }
  }
};

StokerStatus refuse_errno(StokerError* error, std::string_view what, uint64_t size) {
  return refuse(STOKER_OUT_OF_MEMORY, error, fail_errno("cannot {} {}", what, Bytes{size}).message);
}

std::string cpu_property(std::string_view name) {
  std::ifstream properties("/proc/cpuinfo");
  for (std::string line; std::getline(properties, line);) {
    const std::string_view text = line;
    if (const auto colon = text.find(':'); trim(text.substr(0, colon)) == name) {
      return std::string(trim(text.substr(colon + 1)));
    }
  }
  return {};
}

StokerStatus count_devices(uint32_t* count, StokerError* /*error*/) {
  *count = 1;
  return STOKER_OK;
}

StokerStatus describe_device(uint32_t /*ordinal*/, StokerDeviceInfo* info, StokerError* /*error*/) {
  static const StokerDeviceInfo known = [] {
    StokerDeviceInfo cpu{};
    cpu.struct_size = sizeof cpu;
    // Virtual machines give many processors the same name, and tuning results are shared by name,
    // so the family and model numbers are added.
    copy_text(cpu.model, trim(fmt::format("{} ({}/{})", cpu_property("model name"),
                                          cpu_property("cpu family"), cpu_property("model"))));
    copy_text(cpu.target, "cpu");
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    std::memcpy(cpu.uuid, Digest::of(std::string_view(host.data())).bytes.data(), sizeof cpu.uuid);
    cpu.memory_kind = STOKER_MEMORY_HOST;
    cpu.memory_bytes = usable_memory().count;
    cpu.granularity = static_cast<uint64_t>(::getpagesize());
    cpu.compute_units = static_cast<uint32_t>(usable_cpus());
    return cpu;
  }();
  *info = known;
  return STOKER_OK;
}

StokerStatus allocate(uint32_t /*ordinal*/, uint64_t size, int* fd, StokerError* error) {
  Fd memory(::memfd_create("stoker-device", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memory || ::ftruncate(memory.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return refuse_errno(error, "allocate", size);
  }
  *fd = memory.release();
  return STOKER_OK;
}

StokerStatus open_device(uint32_t /*ordinal*/, StokerDevice** device, StokerError* /*error*/) {
  // Keep OpenMP's runtime loaded. Its threads outlive any one kernel, and would crash if it were
  // unloaded along with the last kernel that uses it.
  ::dlopen("libgomp.so.1", RTLD_NOW | RTLD_NODELETE);
  *device = nullptr;
  return STOKER_OK;
}

StokerStatus import_memory(StokerDevice* /*device*/, int fd, uint64_t size, int read_only,
                           StokerMemory** memory, uint64_t* address, StokerError* error) {
  const uint64_t bytes = size + 2 * kGuardBytes;
  void* reserved = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) {
    return refuse_errno(error, "map", size);
  }
  auto* const start = static_cast<std::byte*>(reserved);
  if (::mmap(start + kGuardBytes, size, read_only != 0 ? PROT_READ : PROT_READ | PROT_WRITE,
             MAP_FIXED | (read_only != 0 ? MAP_PRIVATE : MAP_SHARED), fd, 0) == MAP_FAILED) {
    return refuse_errno(error, "map", size);
  }
  *memory = reinterpret_cast<StokerMemory*>(new Mapping{start, bytes});
  *address = reinterpret_cast<uint64_t>(start + kGuardBytes);
  return STOKER_OK;
}

void release_memory(StokerDevice* /*device*/, StokerMemory* memory) {
  const std::unique_ptr<Mapping> mapping(reinterpret_cast<Mapping*>(memory));
  ::munmap(mapping->start, mapping->bytes);
}

StokerStatus write_memory(StokerDevice* /*device*/, uint64_t address, const void* from,
                          uint64_t size, StokerError* /*error*/) {
  std::memcpy(reinterpret_cast<void*>(address), from, size);
  return STOKER_OK;
}

StokerStatus read_memory(StokerDevice* /*device*/, uint64_t address, void* to, uint64_t size,
                         StokerError* /*error*/) {
  std::memcpy(to, reinterpret_cast<const void*>(address), size);
  return STOKER_OK;
}

/// Whether the binary names one of C's functions that set the floating-point mode, or has the bytes
/// of an LDMXCSR instruction. A false alarm costs only a little time at each launch.
bool may_set_arithmetic_mode(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const std::string bytes{std::istreambuf_iterator<char>(file), {}};
  for (std::size_t at = 0; (at = bytes.find('\xAE', at + 1)) < bytes.size() - 1;) {
    const bool has_prefix =
        std::string_view("\x0F\xF8\x78").find(bytes[at - 1]) != std::string::npos;
    if (has_prefix && (static_cast<unsigned char>(bytes[at + 1]) & 0x38U) == 0x10U) {
      return true;
    }
  }
  return !file.is_open() ||
         std::ranges::any_of(
             std::array{"feset", "feupdateenv", "feenableexcept"},
             [&](const char* name) { return bytes.find(name) != std::string::npos; });
}

/// An entry of the form "*name" names a variable that holds two addresses, for `Module::function`
/// and `Module::call`. Kernels built from source use that form, since it works for static and
/// mangled functions too, and for those that take structs.
StokerStatus load_kernel(StokerDevice* /*device*/, const StokerKernelSource* source,
                         StokerKernel** kernel, StokerError* error) {
  auto module = std::make_unique<Module>();
  Result<Fd> binary = duplicate(source->binary_fd);
  if (!binary) {
    return refuse(STOKER_INVALID_ARGUMENT, error, binary.error().message);
  }
  module->binary = *std::move(binary);
  module->path = fmt::format("/proc/self/fd/{}", module->binary.get());
  // A library built with -ffast-math turns on flush-to-zero when it is loaded. Restore the
  // floating-point environment afterwards, so that other kernels' results do not change.
  std::fenv_t arithmetic{};
  std::fegetenv(&arithmetic);
  module->library = ::dlopen(module->path.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::fesetenv(&arithmetic);
  const bool indirect = source->entry[0] == '*';
  void* symbol = module->library != nullptr
                     ? ::dlsym(module->library, source->entry + (indirect ? 1 : 0))
                     : nullptr;
  if (symbol == nullptr) {
    const char* reason = ::dlerror();
    std::string_view text = reason != nullptr ? reason : "its address is null";
    if (text.starts_with(module->path + ": ")) {
      text.remove_prefix(module->path.size() + 2);
    }
    return refuse(STOKER_INVALID_ARGUMENT, error, text);
  }
  module->function = symbol;
  if (indirect) {
    module->function = static_cast<void**>(symbol)[0];
    module->call = reinterpret_cast<decltype(module->call)>(static_cast<void**>(symbol)[1]);
  }
  module->on_team =
      reinterpret_cast<decltype(module->on_team)>(::dlsym(module->library, "GOMP_parallel"));
  module->may_set_team_mode = module->on_team != nullptr && may_set_arithmetic_mode(module->path);
  module->parameters.assign(source->parameters, source->parameters + source->parameter_count);
  *kernel = reinterpret_cast<StokerKernel*>(module.release());
  return STOKER_OK;
}

void unload_kernel(StokerDevice* /*device*/, StokerKernel* kernel) {
  delete reinterpret_cast<Module*>(kernel);
}

StokerStatus create_stream(StokerDevice* /*device*/, StokerStream** stream,
                           StokerError* /*error*/) {
  *stream = nullptr;
  return STOKER_OK;
}

/// Returns the settings of both floating-point units, such as rounding and flushing to zero.
std::pair<unsigned, unsigned> arithmetic_mode() {
  femode_t mode{};
  ::fegetmode(&mode);
  return {mode.__control_word, mode.__mxcsr & ~unsigned{_MM_EXCEPT_MASK}};
}

void reset_arithmetic_mode(void* /*unused*/) { ::fesetmode(FE_DFL_MODE); }

StokerStatus launch(StokerStream* /*stream*/, StokerKernel* kernel, const StokerLaunch* launch,
                    StokerError* /*error*/) {
  const auto* module = reinterpret_cast<const Module*>(kernel);
  const auto mode = arithmetic_mode();
  if (module->call != nullptr) {
    module->call(module->function, launch->arguments);
  } else {
    call_native(module->function, module->parameters, launch->arguments);
  }
  // A mode that the kernel has set must not change other kernels' results.
  if (module->may_set_team_mode || arithmetic_mode() != mode) {
    reset_arithmetic_mode(nullptr);
    if (module->on_team != nullptr) {
      module->on_team(reset_arithmetic_mode, nullptr, 0, 0);
    }
  }
  return STOKER_OK;
}

StokerStatus poll_stream(StokerStream* /*stream*/, uint32_t* unfinished, StokerError* /*error*/) {
  *unfinished = 0;
  return STOKER_OK;
}

}  // namespace

const StokerBackend* cpu_backend() {
  static constexpr StokerBackend kBackend{.struct_size = sizeof(StokerBackend),
                                          .abi_major = STOKER_ABI_MAJOR,
                                          .abi_minor = STOKER_ABI_MINOR,
                                          .name = "cpu",
                                          .flags = 0,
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
  return &kBackend;
}

}  // namespace stoker::agent
