#include <algorithm>
#include <cstring>

#include "common/file_system.h"
#include "common/text.h"
#include "services/client/device/checked_launch.h"
#include "services/client/device/cuda_image.h"
#include "services/client/device/elf_symbol.h"
#include "services/client/device/signature.h"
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

Result<std::shared_ptr<const uint64_t>> hand_over(const Kernel::Impl& kernel,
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
  return std::shared_ptr<const uint64_t>(
      new uint64_t(reply->getHandle()), [session = kernel.device->session](const uint64_t* handle) {
        rpc::Request<schema::AgentFree> free;
        free->initKernels(1).set(0, *handle);
        std::ignore = session->call<schema::AgentFree>(free);
        delete handle;
      });
}

/// Loads now, so that a binary which cannot be loaded is refused here and not at its first launch.
Result<Kernel> install(Kernel::Impl kernel, std::string_view binary, const std::string& entry) {
  Device::Impl& device = *kernel.device;
  STOKER_ASSIGN(std::string image, agent::image_for(device.info, binary));
  image = agent::without_unique_symbols(std::move(image));
  STOKER_ASSIGN(kernel.handle, hand_over(kernel, image, entry));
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
  // The first try may be discarded by the fault of a launch, which its own stream will report.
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
  return Kernel(std::make_shared<const Kernel::Impl>(std::move(kernel)));
}

}  // namespace

Result<Kernel> Device::kernel(const KernelSource& source) const {
  STOKER_TRY(impl_->session->check());
  STOKER_ASSIGN(const std::string probe, agent::signature_probe(source.name));
  const bool on_cpu = info().target == "cpu";
  BuildRequest request;
  request.path = on_cpu ? "kernel.cpp" : "kernel.cu";
  request.source = source.text + probe;
  request.target = info().target;
  request.headers = source.headers;
  if (on_cpu) {
    // Without -Bsymbolic, a kernel named like a function of the C library would call that one.
    request.options = {"-fopenmp", "-Wl,-Bsymbolic", "-Drestrict=__restrict__"};
    if (source.path.ends_with(".c")) {
      // As C++, which the probe of its signature needs.
      request.options.insert(request.options.end(), {"-std=c++20", "-fpermissive"});
    }
    if (info().remote) {
      request.options.push_back("-march=" + impl_->instruction_set);
    }
  } else {
    request.name_expressions = {source.name};
  }
  if (const Path file = source.path; file.has_filename()) {
    // The text is built in a folder of its own, and must still find the headers beside its file.
    request.path = Path(".") / file.filename();
    request.options.push_back((on_cpu ? "-iquote" : "-I") +
                              (Path(".") / file.parent_path()).native());
  }
  request.options.insert(request.options.end(), source.options.begin(), source.options.end());
  Result<Artifact> built = agent::build_or_fall_back(Compiler(impl_->stack), request);
  if (!built) {
    return agent::without_probe(built.error(), source.name);
  }
  STOKER_ASSIGN(const std::string described, agent::described_image(built->bytes));
  STOKER_ASSIGN(auto parameters, agent::read_signature(described, source.name));
  return install({impl_, {}, source.name, std::move(parameters)}, built->bytes,
                 on_cpu ? "*stoker_kernel" : built->lowered_names[source.name]);
}

Result<Kernel> Device::load(std::string_view binary, const std::string& name,
                            std::string_view signature) const {
  STOKER_ASSIGN(auto parameters, agent::parse_signature(signature));
  return install({impl_, {}, printable(name), std::move(parameters)}, binary, name);
}

Device Kernel::device() const { return Device(impl_->device); }

const std::string& Kernel::name() const { return impl_->name; }

std::span<const Parameter> Kernel::parameters() const { return impl_->parameters; }

std::string to_string(const Parameter& parameter) { return agent::describe(parameter); }

Status Kernel::launch(std::span<const Argument> arguments, const LaunchOptions& options) const {
  STOKER_ASSIGN(const uint32_t stream, agent::stream_index(*impl_->device, options.stream));
  STOKER_ASSIGN(auto checked, agent::check_launch(*impl_, arguments, options));
  STOKER_TRY(impl_->device->memory->port().wait_for_borrowers());
  STOKER_TRY(impl_->device->submitter->submit(stream, checked.command, std::move(checked.holds)));
  return {};
}

}  // namespace stoker
