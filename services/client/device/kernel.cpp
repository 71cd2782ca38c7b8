// Building, loading and launching kernels. `Kernel::launch`, at the end, is where a launch begins.
// launch_queue.h follows it from there.
#include <algorithm>
#include <cstring>

#include "common/files/file_system.h"
#include "common/text.h"
#include "services/client/device/checked_launch.h"
#include "services/client/device/cuda_image.h"
#include "services/client/device/elf_symbol.h"
#include "services/client/device/signature.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "stoker/compiler.h"

namespace stoker {
namespace {

using agent::Submitter;
using Wire = schema::AgentAddKernel;

Wire::Kind wire_kind(const Parameter& parameter) {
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
  auto parameters = request->initParameters(static_cast<unsigned>(kernel.parameters.size()));
  for (unsigned i = 0; i < parameters.size(); ++i) {
    const Wire::Kind kind = wire_kind(kernel.parameters[i]);
    parameters[i].setKind(kind);
    parameters[i].setBytes(kind == Wire::Kind::POINTER ? 8 : kernel.parameters[i].dtype.bits / 8);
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
    return fail(Code::kInvalidArgument, "cannot load kernel {} on {}: {}", kernel.name,
                device.info.name,
                std::string_view(refusal.data(), ::strnlen(refusal.data(), refusal.size())));
  }
  kernel.limits = device.submitter->queue().load_limits;
  STOKER_TRY(adopt_signature(kernel));
  return Kernel(std::make_shared<const Kernel::Impl>(std::move(kernel)));
}

bool is_spirv(std::string_view bytes) { return bytes.starts_with("\x03\x02\x23\x07"); }

BuildRequest request_for(const Device::Impl& device, const KernelSource& source) {
  BuildRequest request{
      .source = source.text, .target = device.info.target, .headers = source.headers};
  const bool on_cpu = request.target == "cpu";
  if (on_cpu) {
    // Without -Bsymbolic, a kernel with the name of a C library function would resolve to that
    // function.
    request.options = {"-fopenmp", "-Wl,-Bsymbolic", "-Drestrict=__restrict__"};
    if (source.path.ends_with(".c")) {
      // A C file is compiled as C++, because the signature probe uses templates.
      request.options.insert(request.options.end(), {"-std=c++20", "-fpermissive"});
    }
    if (device.info.remote) {
      request.options.push_back("-march=" + device.instruction_set);
    }
  } else if (request.target == "vulkan") {
    request.path = "kernel.comp";
  } else {
    request.path = "kernel.cu";
    request.name_expressions = {source.name};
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
  const bool on_cpu = request.target == "cpu";
  STOKER_ASSIGN(const std::string probe, agent::signature_probe(source.name));
  request.source = source.text + probe;
  Result<Artifact> built = agent::build_or_fall_back(impl_->stack, request);
  if (!built) {
    return with_language_hint(agent::without_probe(built.error(), source.name), source.text,
                              info());
  }
  STOKER_ASSIGN(const std::string described, agent::described_image(built->bytes));
  STOKER_ASSIGN(auto parameters, agent::read_signature(described, source.name));
  return upload_and_load({impl_, {}, source.name, std::move(parameters)}, built->bytes,
                         on_cpu ? "*stoker_kernel" : built->lowered_names[source.name]);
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
