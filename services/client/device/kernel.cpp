// Building, loading and launching kernels. `Kernel::launch`, at the end, is where a launch begins.
// launch_queue.h follows it from there.
#include <algorithm>
#include <cstring>
#include <set>

#include "common/files/file_system.h"
#include "common/text.h"
#include "services/client/device/checked_launch.h"
#include "services/client/device/cuda_image.h"
#include "services/client/device/elf_symbol.h"
#include "services/client/device/signature.h"
#include "services/client/device/signature_probe.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "stoker/compiler.h"

namespace stoker {
namespace {

using agent::Submitter;
using Wire = schema::AgentAddKernel;

Wire::Kind wire_kind(const Parameter& parameter) {
  if (parameter.kind == Parameter::Kind::kStruct) {
    return Wire::Kind::STRUCT_START;
  }
  if (parameter.kind != Parameter::Kind::kScalar) {
    return Wire::Kind::POINTER;
  }
  return parameter.dtype.code == dlpack::TypeCode::kFloat ? Wire::Kind::FLOAT : Wire::Kind::INTEGER;
}

/// Uploads the binary to the agent, and returns the handle that owns it.
Result<std::shared_ptr<const uint64_t>> upload_binary(const Kernel::Impl& kernel,
                                                      std::string_view binary,
                                                      const std::string& entry) {
  rpc::Request<Wire> request;
  request->setName(kernel.name);
  request->setEntry(entry);
  request->setBinary(rpc::data(binary));
  request->setHasLines(agent::has_line_table(binary));
  std::vector<std::pair<Wire::Kind, std::size_t>> words;
  for (const Parameter& parameter : kernel.parameters) {
    const std::size_t bytes = agent::size_of(parameter);
    for (std::size_t at = 0; at < bytes; at += 8) {
      words.emplace_back(at == 0 ? wire_kind(parameter) : Wire::Kind::STRUCT_REST,
                         std::min<std::size_t>(bytes - at, 8));
    }
  }
  auto parameters = request->initParameters(static_cast<unsigned>(words.size()));
  for (unsigned i = 0; i < parameters.size(); ++i) {
    parameters[i].setKind(words[i].first);
    parameters[i].setBytes(words[i].second);
  }
  STOKER_ASSIGN(const auto reply, kernel.device->session->call<Wire>(request));
  return agent::own_kernel(kernel.device->session, reply->getHandle());
}

/// Some back ends read the parameters from the binary. If this one did, the kernel takes those, and
/// any signature that the user gave must match them.
Status adopt_signature(Kernel::Impl& kernel) {
  const auto& text = kernel.limits.signature;
  if (text[0] == '\0') {
    return {};
  }
  STOKER_ASSIGN(auto found,
                agent::parse_signature({text.data(), ::strnlen(text.data(), text.size())}));
  const std::string given = agent::describe_all(kernel.parameters);
  if (!given.empty() && given != agent::describe_all(found)) {
    return fail(Code::kInvalidArgument,
                "kernel {} takes ({}), and not ({}); its binary says so, and needs no signature",
                kernel.name, agent::describe_all(found), given);
  }
  kernel.parameters = std::move(found);
  return {};
}

/// Returns what to do about the usual reasons for which a precompiled binary does not load.
std::string_view loading_hint(std::string_view reason, const std::string& entry) {
  const auto lacks = [&](const std::string& symbol) {
    return reason.find("undefined symbol: " + symbol) != std::string_view::npos;
  };
  if (lacks("omp_") || lacks("GOMP_")) {
    return "; build it with -fopenmp";
  }
  return reason.ends_with(entry) && lacks(entry) ? R"(; in C++, declare it extern "C")" : "";
}

/// Uploads the binary and has the executor load it at once, so that a bad binary is refused here
/// and not at its first launch.
Result<Kernel> upload_and_load(Kernel::Impl kernel, std::string_view binary,
                               const std::string& entry) {
  Device::Impl& device = *kernel.device;
  STOKER_ASSIGN(std::string image, agent::image_for(device.info, binary));
  image = agent::without_unique_symbols(std::move(image));
  STOKER_ASSIGN(kernel.handle, upload_binary(kernel, image, entry));
  agent::QueuedCommand command{.operation = agent::Operation::kLoad};
  command.kernel = *kernel.handle;
  command.timeout_ms = device.launch_timeout_ms;

  const std::scoped_lock lock(device.loading);
  const auto load = [&]() -> Status {
    STOKER_ASSIGN(const auto loaded,
                  device.submitter->submit(agent::kLoadStream, command, {kernel.handle}));
    STOKER_TRY(device.submitter->reach(loaded, Submitter::Wait::kYes));
    return {};
  };
  // A fault in an earlier launch discards this load along with the rest of the queue, so try twice.
  // That launch's own stream reports the fault.
  if (const Status first = load(); !first) {
    STOKER_TRY(first.error().code == Code::kCancelled ? first : load());
  }
  const auto& refusal = device.submitter->queue().load_error;
  if (refusal[0] != '\0') {
    const std::string_view reason(refusal.data(), ::strnlen(refusal.data(), refusal.size()));
    return fail(Code::kInvalidArgument, "cannot load kernel {} on {}: {}{}", kernel.name,
                device.info.name, reason, loading_hint(reason, entry));
  }
  kernel.limits = device.submitter->queue().load_limits;
  STOKER_TRY(adopt_signature(kernel));
  return Kernel(std::make_shared<const Kernel::Impl>(std::move(kernel)));
}

bool is_spirv(std::string_view bytes) { return bytes.starts_with("\x03\x02\x23\x07"); }

bool turns_on_debug_information(std::string_view option) {
  return option == "-g" || option == "-g1" || option == "-g2" || option == "-g3" ||
         option.starts_with("-ggdb");
}

BuildRequest request_for(const Device::Impl& device, const KernelSource& source) {
  BuildRequest request{
      .source = source.text, .target = device.info.target, .headers = source.headers};
  const bool on_cpu = request.target == "cpu";
  if (on_cpu) {
    // Without -Bsymbolic, a kernel with the name of a C library function would resolve to that
    // function.
    request.options = {"-fopenmp", "-Wl,-Bsymbolic", "-Drestrict=__restrict__"};
    if (source.path.ends_with(".c")) {
      // A C file is compiled as C++, because the signature probe uses templates. The macro keeps
      // C++'s overloads out of <math.h> and <stdlib.h>, so that `exp` of a float is a double.
      // With <tgmath.h> it is not, and those overloads take the place of its macros.
      const bool is_generic = source.text.find("<tgmath.h>") != std::string::npos;
      request.options.insert(
          request.options.end(),
          {"-std=c++20", "-fpermissive",
           is_generic ? "-includemath.h" : "-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS="});
    }
    if (std::ranges::any_of(source.options, turns_on_debug_information)) {
      // With DWARF 5, the addr2line of binutils 2.40 gives some lines the wrong file.
      request.options.emplace_back("-gdwarf-4");
    }
    if (device.info.remote) {
      request.options.push_back("-march=" + device.instruction_set);
    }
  } else if (request.target == "vulkan") {
    request.path = "kernel.comp";
  } else {
    request.path = "kernel.cu";
  }
  if (const Path file = source.path; file.has_filename()) {
    // The source is compiled in a folder of its own, but must still find the headers beside the
    // file that it came from.
    request.path = Path(".") / file.filename();
    request.options.push_back((on_cpu ? "-iquote" : "-I") +
                              (Path(".") / file.parent_path()).native());
  }
  request.options.insert(request.options.end(), source.options.begin(), source.options.end());
  return request;
}

/// If the source is in the language of another kind of device, adds that to the compiler's error.
Error with_language_hint(Error error, std::string_view text, const DeviceInfo& device) {
  const bool is_cuda = text.find("__global__") != std::string_view::npos && device.target == "cpu";
  const bool is_glsl = trim(text).starts_with("#version");
  if (error.code == Code::kCompileError && (is_cuda || is_glsl)) {
    error.message =
        fmt::format("{}\n{} does not run {}; open \"{}:0\" for that", trim(error.message),
                    device.name, is_glsl ? "GLSL" : "CUDA", is_glsl ? "vulkan" : "cuda");
  }
  return error;
}

/// Returns the functions that share a build with the kernel, itself included, or none if it needs a
/// build of its own. Optional functions, which are mostly helpers, are left out unless the kernel
/// is one of them, since naming one makes the compiler emit it.
std::vector<agent::Declaration> build_companions(std::vector<agent::Declaration> functions,
                                                 const std::string& name) {
  const auto kernel = std::ranges::find(functions, name, &agent::Declaration::full_name);
  if (kernel == functions.end() || kernel->is_template) {
    return {};
  }
  const bool with_optional = kernel->is_optional;
  std::set<std::string> listed{"main"};
  std::erase_if(functions, [&](const agent::Declaration& function) {
    return function.is_template || (function.is_optional && !with_optional) ||
           !listed.insert(function.full_name()).second;
  });
  return functions.size() > 1 ? functions : std::vector<agent::Declaration>();
}

/// Builds one kernel from source, and loads it.
class KernelBuild {
 public:
  KernelBuild(std::shared_ptr<Device::Impl> device, const KernelSource& source,
              BuildRequest request)
      : device_(std::move(device)),
        source_(source),
        request_(std::move(request)),
        functions_(agent::functions_of(source)) {}

  Result<Kernel> run() const {
    STOKER_ASSIGN(const std::string probe, agent::probe_one(source_.name));
    const auto companions = build_companions(functions_, source_.name);
    const auto place = std::ranges::find(companions, source_.name, &agent::Declaration::full_name);
    if (place != companions.end()) {
      // The outline is only a guess. If anything is amiss, a build of this kernel alone either
      // succeeds or gives the right error.
      Result<Kernel> kernel =
          build_and_load(agent::probe_all(companions), std::to_string(place - companions.begin()));
      if (kernel || (kernel.error().code != Code::kCompileError &&
                     kernel.error().code != Code::kInvalidArgument)) {
        return kernel;
      }
    }
    return build_and_load(probe, "");
  }

 private:
  [[nodiscard]] Error with_template_hint(Error error) const {
    const auto found = std::ranges::find(functions_, source_.name, &agent::Declaration::full_name);
    if (error.message.starts_with("cannot find kernel") && found != functions_.end() &&
        found->is_template) {
      error.message = fmt::format(
          R"(kernel {0} is a template; name an instance, as in "{0}<float>")", source_.name);
    }
    return error;
  }

  /// `suffix` ends the names of the probe's variables for this kernel.
  Result<Kernel> build_and_load(const std::string& probe, const std::string& suffix) const {
    const std::string& name = source_.name;
    const bool on_cpu = request_.target == "cpu";
    BuildRequest request = request_;
    request.source = source_.text + probe;
    if (!on_cpu && suffix.empty()) {
      request.name_expressions = {name};
    }
    Result<Artifact> built = on_cpu ? Compiler(device_->stack).build(request)
                                    : agent::build_for_gpu(device_->stack, std::move(request));
    if (!built) {
      return with_language_hint(with_template_hint(agent::without_probe(built.error(), name)),
                                source_.text, device_->info);
    }
    STOKER_ASSIGN(const std::string described, agent::described_image(built->bytes));
    STOKER_ASSIGN(auto parameters, agent::read_signature(described, name, suffix));
    const std::string entry =
        on_cpu           ? fmt::format("*{}{}", agent::kEntrySymbol, suffix)
        : suffix.empty() ? built->lowered_names[name]
                         : std::string(agent::find_elf_function(described, name).value_or(name));
    auto names = agent::find_parameter_names(functions_, name, parameters.size());
    return upload_and_load({device_, {}, name, std::move(parameters), std::move(names), built->log},
                           built->bytes, entry);
  }

  const std::shared_ptr<Device::Impl> device_;
  const KernelSource& source_;
  const BuildRequest request_;
  const std::vector<agent::Declaration> functions_;
};

}  // namespace

Result<Kernel> Device::kernel(const KernelSource& source) const {
  STOKER_TRY(impl_->session->check());
  if (is_spirv(source.text)) {
    return load(source.text, source.name, "");
  }
  if (source.text.empty()) {
    return fail(Code::kInvalidArgument, "the source of kernel {} is empty{}",
                printable(source.name),
                source.path.empty() ? "" : "; `text` must hold what its file does");
  }
  BuildRequest request = request_for(*impl_, source);
  if (!compile::check_target(request.target)) {
    return fail(Code::kInvalidArgument,
                "the pool has no compiler for {}; give it a precompiled binary and its signature",
                info().name);
  }
  if (request.target == "vulkan") {
    STOKER_ASSIGN(const Artifact shader, Compiler(impl_->stack).build(request));
    return load(shader.bytes, source.name, "");
  }
  return KernelBuild(impl_, source, std::move(request)).run();
}

Result<Kernel> Device::load(std::string_view binary, const std::string& name,
                            std::string_view signature) const {
  if (is_spirv(binary) && (info().target == "cpu" || compile::CudaTarget::parse(info().target))) {
    return fail(Code::kInvalidArgument, "the binary is SPIR-V, which is for Vulkan and not for {}",
                info().name);
  }
  STOKER_ASSIGN(auto parameters, agent::parse_signature(signature));
  return upload_and_load({impl_, {}, printable(name), std::move(parameters)}, binary, name);
}

Device Kernel::device() const { return Device(impl_->device); }

const std::string& Kernel::name() const { return impl_->name; }

std::span<const Parameter> Kernel::parameters() const { return impl_->parameters; }

std::span<const std::string> Kernel::parameter_names() const { return impl_->parameter_names; }

const std::string& Kernel::log() const { return impl_->log; }

std::string to_string(const Parameter& parameter) { return agent::describe(parameter); }

Status Kernel::launch(std::span<const Argument> arguments, const LaunchOptions& options) const {
  STOKER_ASSIGN(const uint32_t stream, agent::stream_index(*impl_->device, options.stream));
  STOKER_ASSIGN(auto checked, agent::check_launch(*impl_, arguments, options));
  STOKER_TRY(impl_->device->memory->port().wait_for_borrowers());
  STOKER_TRY(
      impl_->device->submitter->submit(stream, checked.command, std::move(checked.keep_alive)));
  return {};
}

}  // namespace stoker
