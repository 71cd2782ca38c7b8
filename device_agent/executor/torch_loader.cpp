#include "device_agent/executor/torch_loader.h"

#include <dlfcn.h>

#include "common/process/subprocess.h"

namespace stoker::agent {
namespace {

Result<void*> open_library(const Path& path) {
  void* const library = ::dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL);
  if (library == nullptr) {
    return fail(Code::kUnavailable, "the agent cannot load libtorch: {}", ::dlerror());
  }
  return library;
}

template <class Function>
Result<Function*> find_function(void* library, const char* name) {
  void* const function = ::dlsym(library, name);
  if (function == nullptr) {
    return fail(Code::kUnsupported, "the agent's libtorch is too old: {}", ::dlerror());
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

Path torch_plugin() { return program_directory().parent_path() / STOKER_TORCH_PLUGIN; }

Result<const libtorch::Runtime*> load_torch(const Path& folder, bool with_cuda) {
  // Load libtorch by its full path first. The plug-in and the models ask for it only by name, and
  // the loader then gives them this copy.
  STOKER_ASSIGN(void* const core, open_library(folder / "libtorch_cpu.so"));
  STOKER_ASSIGN(const auto version, find_function<uint64_t()>(core, "aoti_torch_abi_version"));
  const uint64_t major = version() >> 56U;
  const uint64_t minor = version() >> 48U & 0xffU;
  if (major != STOKER_TORCH_MAJOR || minor != STOKER_TORCH_MINOR) {
    return fail(Code::kUnsupported,
                "this Stoker runs models with torch {}.{}, and {} holds torch {}.{}; set "
                "agent.libtorch, or build Stoker beside that torch",
                STOKER_TORCH_MAJOR, STOKER_TORCH_MINOR, folder, major, minor);
  }
  if (with_cuda) {
    STOKER_TRY(open_library(folder / "libtorch_cuda.so"));
  }
  STOKER_ASSIGN(void* const plugin, open_library(torch_plugin()));
  STOKER_ASSIGN(const auto entry, find_function<decltype(stoker_torch)>(plugin, "stoker_torch"));
  return entry();
}

}  // namespace stoker::agent
