#include "device_agent/backends/cuda/kernel.h"

#include <elf.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <vector>

#include "common/text.h"

namespace stoker::cuda {
namespace {

/// Refuses a truncated cubin. The driver is not told an image's size, so it would read past the
/// end.
Status check_not_truncated(std::string_view image) {
  if (!image.starts_with(ELFMAG)) {
    return {};
  }
  Elf64_Ehdr header{};
  std::memcpy(&header, image.data(), std::min(image.size(), sizeof header));
  const auto holds = [&](uint64_t offset, uint64_t size) {
    return offset <= image.size() && size <= image.size() - offset;
  };
  if (!holds(0, sizeof header) || !holds(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)) ||
      !holds(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr))) {
    return fail(Code::kInvalidArgument, "the binary is truncated");
  }
  if (header.e_machine != EM_CUDA) {
    return fail(Code::kInvalidArgument, "the binary was not built for a GPU");
  }
  return {};
}

/// Returns a clause for an error message that names the toolkit which built the binary, and says
/// what to do if that is too new for the driver. It is empty if the binary does not name one.
std::string origin_of(std::string_view image) {
  constexpr std::string_view kBanner = "Cuda compilation tools, release ";
  const std::size_t at = image.find(kBanner);
  if (at == std::string_view::npos) {
    return {};
  }
  std::istringstream release(std::string(image.substr(at + kBanner.size(), 5)));
  int major = 0;
  int minor = 0;
  if (char dot = 0; !(release >> major >> dot >> minor)) {
    return {};
  }
  const int toolkit = (major * 1000) + (minor * 10);
  const std::string origin = ", and the binary was built by CUDA " + version_name(toolkit);
  // A driver loads the cubins of any toolkit of its major version, but no newer PTX.
  const bool too_new =
      image.starts_with(ELFMAG) ? major > driver().version / 1000 : toolkit > driver().version;
  return too_new ? fmt::format(
                       "{}; upgrade the driver, or build with STOKER_NVRTC set to the "
                       "libnvrtc.so of CUDA {} or older",
                       origin, version_name(driver().version))
                 : origin;
}

}  // namespace

Result<std::unique_ptr<Kernel>> Kernel::load(DeviceId device, const StokerKernelSource& source) {
  // PTX must end in a zero byte, which `std::string` provides.
  std::string image(source.binary_size, '\0');
  if (::pread(source.binary_fd, image.data(), image.size(), 0) != std::ssize(image)) {
    return fail_errno("cannot read the binary");
  }
  STOKER_TRY(check_not_truncated(image));
  auto kernel = std::make_unique<Kernel>();
  kernel->parameter_count_ = source.parameter_count;
  for (uint32_t i = 0; i < source.parameter_count; ++i) {
    if (source.parameters[i].kind != STOKER_PARAMETER_STRUCT_REST || i == 0) {
      kernel->first_words_.push_back(i);
      kernel->sizes_.push_back(0);
    }
    kernel->sizes_.back() += source.parameters[i].size;
  }
  STOKER_TRY(kernel->load_module(image));
  const Outcome found =
      driver().cuModuleGetFunction.unchecked(&kernel->function_, kernel->module_, source.entry);
  if (found == Outcome::kNotFound) {
    return fail(Code::kInvalidArgument,
                "the binary has no __global__ function {}; declare it extern \"C\", or give its "
                "mangled name",
                printable(source.entry));
  }
  STOKER_TRY(check(found, driver().cuModuleGetFunction.name));
  // Load the function now. The driver would otherwise do so at its first launch, which might then
  // have to wait for every other stream.
  STOKER_TRY(driver().cuFuncLoad(kernel->function_));
  STOKER_TRY(kernel->check_parameters());
  STOKER_TRY(kernel->learn_limits(device));
  return kernel;
}

Kernel::~Kernel() {
  if (module_ != nullptr) {
    driver().cuModuleUnload.unchecked(module_);
  }
}

KernelNode Kernel::bind(const StokerLaunch& launch, Pointers& pointers) const {
  for (std::size_t i = 0; i < first_words_.size(); ++i) {
    pointers[i] = const_cast<uint64_t*>(&launch.arguments[first_words_[i]]);
  }
  return {.function = function_,
          .grid = std::to_array(launch.grid),
          .block = std::to_array(launch.block),
          .shared_bytes = launch.shared_bytes,
          .parameters = pointers.data()};
}

Status Kernel::load_module(const std::string& image) {
  std::array<char, 256> log{};
  std::array options{JitOption::kErrorLog, JitOption::kErrorLogSize};
  std::array<void*, 2> values{log.data(), reinterpret_cast<void*>(log.size() - 1)};
  ModuleHandle module = nullptr;
  const Status loaded = driver().cuModuleLoadDataEx(&module, image.c_str(), options.size(),
                                                    options.data(), values.data());
  if (loaded) {
    module_ = module;
    return {};
  }
  if (loaded.error().code != Code::kInvalidArgument) {
    return loaded.error();
  }
  return fail(Code::kInvalidArgument, "{}; the driver supports CUDA {}{}{}{}",
              loaded.error().message, version_name(driver().version), origin_of(image),
              log[0] != '\0' ? ". " : "", trim(log.data()));
}

Status Kernel::check_parameters() const {
  std::vector<std::size_t> actual;
  while (actual.size() <= agent::kMaxParameters) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const Outcome outcome =
        driver().cuFuncGetParamInfo.unchecked(function_, actual.size(), &offset, &size);
    if (outcome == Outcome::kInvalidValue) {
      break;
    }
    STOKER_TRY(check(outcome, driver().cuFuncGetParamInfo.name));
    actual.push_back(size);
  }
  if (actual != sizes_) {
    return fail(Code::kInvalidArgument,
                "its parameters take ({}) bytes, and those of the signature take ({})",
                fmt::join(actual, ", "), fmt::join(sizes_, ", "));
  }
  return {};
}

Status Kernel::learn_limits(DeviceId device) {
  int threads = 0;
  int all = 0;
  int fixed = 0;
  STOKER_TRY(driver().cuFuncGetAttribute(&threads, FunctionAttribute::kMaxBlockThreads, function_));
  STOKER_TRY(driver().cuFuncGetAttribute(&fixed, FunctionAttribute::kStaticSharedBytes, function_));
  STOKER_TRY(driver().cuDeviceGetAttribute(&all, DeviceAttribute::kMaxSharedBytesOptIn, device));
  limits_ = {.struct_size = sizeof limits_,
             .max_block_threads = static_cast<uint32_t>(threads),
             .max_shared_bytes = static_cast<uint32_t>(all - fixed)};
  // A launch gets no more than 48 KiB of dynamic shared memory unless the function opts in.
  return driver().cuFuncSetAttribute(function_, FunctionAttribute::kMaxDynamicSharedBytes,
                                     all - fixed);
}

}  // namespace stoker::cuda
