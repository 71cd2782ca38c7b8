/// stoker-nvrtc LIBRARY OUTPUT SOURCE [--target=T | --name=EXPRESSION | OPTION]...
/// stoker-nvrtc LIBRARY --list-capabilities
///
/// Wraps the NVRTC library in a program, so that it can be sandboxed, limited and killed like any
/// other compiler. It writes a packed `Product`. The pool and the client run this program; it is
/// not for users.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <optional>
#include <set>
#include <span>

#include "common/files/file_system.h"
#include "common/files/temporary_directory.h"
#include "common/text.h"
#include "services/contracts/compile/build_spec.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "services/contracts/compile/nvrtc_headers.h"

namespace stoker::compile {
namespace {

/// From version 12.9, NVRTC has a cache of its own, which is turned off here. It would start the
/// GPU driver, and a hit in it loses the messages of ptxas.
constexpr int kFirstWithCache = 12090;

/// A source can hide `__TIME__` or `__DATE__` from the client's scan by pasting tokens, and its
/// product would then be cached with a stale time. NVRTC lets neither macro be redefined, but cuts
/// their text out of what `ctime` returns, which this program replaces. With this in the place of
/// the date, each macro expands to an unfinished call of `kClockMacro`, which is always an error.
constexpr std::string_view kFailingClock = "Thu \" __Z( \" __Z( \"    \"\n";
constexpr const char* kClockMacro = "-D__Z()=";
bool clock_fails = false;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

/// The NVRTC library, loaded at run time so that building Stoker needs no CUDA toolkit.
class Nvrtc {
 public:
  static Result<Nvrtc> load(const Path& library) {
    // NVRTC opens its library of built-ins by name alone, which fails in a wheel's directory
    // because that is on no search path. Loading it first, by its full path, lets NVRTC find it.
    STOKER_ASSIGN(const auto names, local_file_system().list(library.parent_path()));
    for (const std::string& name : names) {
      if (name.starts_with("libnvrtc-builtins.so.")) {
        ::dlopen((library.parent_path() / name).c_str(), RTLD_NOW);
      }
    }
    Nvrtc nvrtc;
    nvrtc.library_ = ::dlopen(library.c_str(), RTLD_NOW);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
    if (nvrtc.library_ == nullptr) {
      return fail(Code::kNotFound, "{}", ::dlerror());
    }
    return nvrtc;
  }

  /// Calls the function of that name, which must return an `nvrtcResult`.
  template <class... Args>
  Status call(const std::string& name, Args... args) const {
    const auto function = reinterpret_cast<int (*)(Args...)>(::dlsym(library_, name.c_str()));
    const auto describe =
        reinterpret_cast<const char* (*)(int)>(::dlsym(library_, "nvrtcGetErrorString"));
    if (function == nullptr || describe == nullptr) {
      return fail(Code::kUnsupported, "the library has no {}; it must be NVRTC 11.1 or newer",
                  name);
    }
    const int result = function(args...);
    return result == 0 ? Status() : fail(Code::kCompileError, "{}: {}", name, describe(result));
  }

  /// Returns one of a program's outputs. `what` is "CUBIN", "PTX" or "ProgramLog".
  Result<std::string> get(const std::string& what, void* program) const {
    std::size_t size = 0;
    STOKER_TRY(call("nvrtcGet" + what + "Size", program, &size));
    std::string bytes(size, '\0');
    STOKER_TRY(call("nvrtcGet" + what, program, bytes.data()));
    if (what != "CUBIN" && bytes.ends_with('\0')) {
      bytes.pop_back();
    }
    return bytes;
  }

 private:
  void* library_ = nullptr;
};

struct Task {
  std::string path;
  std::string text;
  std::vector<std::string> targets;
  std::vector<std::string> names;
  std::vector<std::string> options;
  /// What to use in the place of <cuda.h>, if anything.
  std::optional<std::string> driver_header;
  std::set<std::string> logs_printed;
};

/// Many sources include <cuda.h> out of habit, or for its types. NVRTC refuses the host functions
/// that it declares, so this returns its text with those marked as device functions.
std::optional<std::string> driver_header_for_device(std::span<const std::string> options) {
  constexpr std::string_view kMarker = "\n#define CUDAAPI\n";
  for (const std::string& option : options) {
    if (!option.starts_with("-I")) {
      continue;
    }
    if (auto text =
            read_file(local_file_system(), Path(option.substr(2)) / "cuda.h", mebibytes(64))) {
      const std::size_t at = text->find(kMarker);
      return at == std::string::npos
                 ? std::nullopt
                 : std::optional(text->insert(at + kMarker.size() - 1, " __device__"));
    }
  }
  return std::nullopt;
}

Result<std::string> compile(const Nvrtc& nvrtc, Task& task, const std::string& target,
                            Product& product) {
  void* program = nullptr;
  const char* const header = task.driver_header ? task.driver_header->c_str() : "";
  const char* const header_name = "cuda.h";
  STOKER_TRY(nvrtc.call("nvrtcCreateProgram", &program, task.text.c_str(), task.path.c_str(),
                        task.driver_header ? 1 : 0, &header, &header_name));
  for (const std::string& name : task.names) {
    STOKER_TRY(nvrtc.call("nvrtcAddNameExpression", program, name.c_str()));
  }
  const std::string architecture = "--gpu-architecture=" + target;
  std::vector<const char*> options{architecture.c_str()};
  for (const std::string& option : task.options) {
    options.push_back(option.c_str());
  }
  if (clock_fails) {
    options.push_back(kClockMacro);
  }
  const Status compiled =
      nvrtc.call("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());
  STOKER_ASSIGN(const std::string log, nvrtc.get("ProgramLog", program));
  // An error may be the failing clock's doing, so `compile_for_cache` reports the real ones.
  if ((compiled || !clock_fails) && task.logs_printed.insert(log).second) {
    fmt::print(stderr, "{}", log);
  }
  if (!compiled) {
    return within(target, compiled.error());
  }
  for (const std::string& name : task.names) {
    const char* lowered = nullptr;
    STOKER_TRY(nvrtc.call("nvrtcGetLoweredName", program, name.c_str(), &lowered));
    product.lowered_names[name] = lowered;
  }
  STOKER_ASSIGN(std::string image, nvrtc.get(target.starts_with("sm_") ? "CUBIN" : "PTX", program));
  STOKER_TRY(nvrtc.call("nvrtcDestroyProgram", &program));
  return image;
}

/// Fails for a source that reads the clock. The pool takes an error that names SOURCE_DATE_EPOCH
/// for no fault of the source, and so has the client build it uncached.
Result<std::string> compile_for_cache(const Nvrtc& nvrtc, Task& task, const std::string& target,
                                      Product& product) {
  clock_fails = true;
  Result<std::string> image = compile(nvrtc, task, target, product);
  clock_fails = false;
  if (image) {
    return image;
  }
  STOKER_TRY(compile(nvrtc, task, target, product));
  return fail(Code::kUnsupported, "it uses __TIME__ or __DATE__, which SOURCE_DATE_EPOCH forbids");
}

/// If the targets include no PTX, adds that of the oldest architecture, so that the bundle also
/// runs on newer devices. An architecture with a suffix gets none, as its PTX would not run on
/// them.
void add_fallback(std::vector<std::string>& targets) {
  std::optional<CudaTarget> oldest;
  for (const std::string& name : targets) {
    const auto target = CudaTarget::parse(name);
    if (!target || target->ptx) {
      return;
    }
    if (!oldest || target->capability < oldest->capability) {
      oldest = target;
    }
  }
  if (oldest && oldest->suffix == '\0') {
    targets.push_back(fmt::format("compute_{}", oldest->capability));
  }
}

/// Prints each compute capability that the library can compile for, such as 90, on a line.
Status list_capabilities(const Path& library) {
  STOKER_ASSIGN(const Nvrtc nvrtc, Nvrtc::load(library));
  int count = 0;
  STOKER_TRY(nvrtc.call("nvrtcGetNumSupportedArchs", &count));
  std::vector<int> capabilities(count);
  STOKER_TRY(nvrtc.call("nvrtcGetSupportedArchs", capabilities.data()));
  for (const int capability : capabilities) {
    fmt::print("{}\n", capability);
  }
  return {};
}

Status run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 2 && arguments[1] == "--list-capabilities") {
    return list_capabilities(arguments[0]);
  }
  if (arguments.size() < 4) {
    return fail(Code::kInvalidArgument, "Stoker runs this program itself; use `stoker build`");
  }
  Task task;
  task.path = arguments[2];
  STOKER_ASSIGN(const std::string text, read_file(local_file_system(), task.path, gibibytes(1)));
  task.text = without_byte_order_mark(text);
  for (const std::string& word : std::span(arguments).subspan(3)) {
    if (word.starts_with("--target=") || word.starts_with("--name=")) {
      (word.starts_with("--name=") ? task.names : task.targets)
          .push_back(word.substr(word.find('=') + 1));
    } else {
      task.options.push_back(word);
    }
  }
  // These are searched last. Headers given to NVRTC in memory would hide the user's of the same
  // name.
  STOKER_ASSIGN(const auto standard, TemporaryDirectory::create(Path(arguments[1]).parent_path()));
  for (const auto& [name, header] : nvrtc_standard_headers()) {
    STOKER_TRY(standard.write(name, header));
  }
  task.options.push_back("-I" + standard.path().native());
  task.driver_header = driver_header_for_device(task.options);
  const bool bundled = task.targets.size() != 1;
  if (bundled) {
    add_fallback(task.targets);
  }

  STOKER_ASSIGN(const Nvrtc nvrtc, Nvrtc::load(arguments[0]));
  int major = 0;
  int minor = 0;
  STOKER_TRY(nvrtc.call("nvrtcVersion", &major, &minor));
  const int version = (major * 1000) + (minor * 10);
  if (version >= kFirstWithCache) {
    task.options.emplace_back("--no-cache");
  }
  // The pool's sandbox sets this, to forbid every compiler to read the clock.
  const char* const epoch = std::getenv("SOURCE_DATE_EPOCH");  // NOLINT(concurrency-mt-unsafe)
  const auto build =
      epoch != nullptr && std::string_view(epoch) == "none" ? compile_for_cache : compile;
  Product product;
  std::map<std::string, std::string> images;
  for (const std::string& target : task.targets) {
    STOKER_ASSIGN(product.bytes, build(nvrtc, task, target, product));
    images[target] = product.bytes;
  }
  if (bundled) {
    STOKER_ASSIGN(product.bytes, pack_cuda_bundle(version, images));
  }
  return local_file_system().replace(arguments[1], bytes_of(pack_product(product)),
                                     Durability::kUnsynced);
}

}  // namespace
}  // namespace stoker::compile

/// Takes the place of the C library's for NVRTC. See `kFailingClock`.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] char* ctime(const std::time_t* now) noexcept {
  static std::array<char, 26> text{};  // The size that `ctime_r` asks for.
  if (!stoker::compile::clock_fails) {
    return ::ctime_r(now, text.data());
  }
  stoker::compile::kFailingClock.copy(text.data(), text.size() - 1);
  return text.data();
}

int main(int argc, char** argv) {
  const stoker::Status status = stoker::compile::run({argv + 1, argv + argc});
  if (!status) {
    fmt::print(stderr, "stoker-nvrtc: {}\n", status.error().message);
  }
  return status ? 0 : 1;
}
