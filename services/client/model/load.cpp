// From a file to a model that the agent holds.
#include <fcntl.h>

#include "common/files/temporary_directory.h"
#include "common/process/subprocess.h"
#include "common/text.h"
#include "services/client/device/checked_launch.h"
#include "services/client/model/loaded_model.h"
#include "services/client/model/weights.h"
#include "services/rpc/await.h"

namespace stoker {
namespace {

using model::Archive;

constexpr Bytes kUploadPart = mebibytes(4);

/// Runs `stoker model build`, whose progress and errors go to a file.
Status build(const Path& program, const Path& package, const Device::Impl& device) {
  const std::string search_path =
      device.stack.programs.empty()
          ? fmt::format("{}:{}", program_directory(), environment_variable("PATH").value_or(""))
          : device.stack.programs.native();
  const Result<Path> stoker = find_program("stoker", search_path);
  if (!stoker) {
    return fail(Code::kUnsupported,
                "it is an exported program, and the `stoker` command that would build it is not on "
                "PATH; load the package that `stoker model build` makes of it");
  }
  Command command{.arguments = {*stoker, "model", "build", std::filesystem::absolute(program),
                                "--target", device.info.target, "-o", package},
                  .environment = current_environment()};
  if (!device.stack.home.empty()) {
    (*command.environment)["STOKER_HOME"] = device.stack.home;
  }
  const Path log = package.parent_path() / "log";
  const Fd errors(::creat(log.c_str(), 0600));
  command.descriptors = {{2, errors.get()}};
  STOKER_ASSIGN(const auto process, local_launcher().start(command));
  Result<ExitStatus> status = process->wait(Deadline::after(0s));
  for (; !status; status = process->wait(Deadline::after(rpc::kInterruptPeriod))) {
    STOKER_TRY(rpc::check_interrupt());
  }
  if (!status->success()) {
    STOKER_ASSIGN(const std::string printed, read_file(local_file_system(), log, mebibytes(16)));
    const std::size_t verdict = printed.rfind("stoker: ");
    return fail(
        Code::kCompileError, "`stoker model build` ended with {}: {}", status->describe(),
        trim(std::string_view(printed).substr(verdict != std::string::npos ? verdict + 8 : 0)));
  }
  return {};
}

Result<Archive> open_package(const Path& path, const Device::Impl& device) {
  STOKER_ASSIGN(Archive archive, model::open_archive(path));
  if (archive.description.is_package) {
    return archive;
  }
  // The open file outlasts its folder.
  STOKER_ASSIGN(const auto folder, TemporaryDirectory::create());
  STOKER_TRY(build(path, folder.path() / "package.pt2", device));
  return model::open_archive(folder.path() / "package.pt2");
}

Status append(Model::Impl& model, const std::string& file, ByteView bytes) {
  rpc::Request<schema::AgentModelFile> request;
  request->setModel(*model.handle);
  request->setName(file);
  request->setData(rpc::data(text_of(bytes)));
  STOKER_TRY(model.device->session->call<schema::AgentModelFile>(request));
  return rpc::check_interrupt();
}

Status upload(Model::Impl& model, const Archive& archive, const std::string& member,
              const std::string& file) {
  STOKER_ASSIGN(auto reader, archive.zip.reader(member));
  std::vector<std::byte> part;
  for (Bytes left = archive.zip.members().at(member).size; left.count != 0;
       left.count -= part.size()) {
    part.resize(std::min(left, kUploadPart).count);
    STOKER_TRY(reader.read(part));
    STOKER_TRY(append(model, file, part));
  }
  return reader.finish();
}

Status upload_package(Model::Impl& model, const Archive& archive) {
  const model::Description& package = archive.description;
  STOKER_TRY(upload(model, archive, package.library, agent::kModelLibrary));
  if (!package.operators.empty()) {
    STOKER_TRY(upload(model, archive, package.operators, agent::kModelOperators));
  }
  for (const std::string& cubin : package.cubins) {
    STOKER_TRY(upload(model, archive, cubin, Path(cubin).filename()));
  }
  STOKER_ASSIGN(const auto weights, model::share_weights(archive, *model.device, *model.handle));
  agent::ManifestHeader header;
  package.torch_version.copy(header.torch_version.data(), header.torch_version.size() - 1);
  STOKER_TRY(append(model, agent::kModelManifest, std::as_bytes(std::span(&header, 1))));
  for (ByteView left = std::as_bytes(std::span(weights)); !left.empty();) {
    const ByteView part = left.first(std::min<std::size_t>(left.size(), kUploadPart.count));
    STOKER_TRY(append(model, agent::kModelManifest, part));
    left = left.subspan(part.size());
  }
  return {};
}

Result<Model> load_archive(const std::shared_ptr<Device::Impl>& device, const Path& path,
                           const ModelOptions& options) {
  STOKER_TRY(device->session->check());
  STOKER_TRY(model::check_runs_models(device->info.target));
  auto model = std::make_shared<Model::Impl>();
  model->device = device;
  model->name = printable(path.filename().native());
  STOKER_ASSIGN(model->timeout_ms, agent::encode_timeout(*device, options.timeout));
  STOKER_ASSIGN(Archive archive, open_package(path, *device));
  STOKER_TRY(model::check_device(archive.description, device->info.target));
  if (!options.trust_sizes) {
    STOKER_TRY(model::check_sizes_can_be_checked(archive.description));
  }

  rpc::Request<schema::AgentOpenModel> request;
  request->setName(model->name);
  STOKER_ASSIGN(const auto opened, device->session->ask<schema::AgentOpenModel>(request));
  model->handle = agent::own_kernel(device->session, opened->getHandle());
  STOKER_TRY(model::check_processor(archive.description, rpc::view(opened->getProcessor())));
  STOKER_TRY(upload_package(*model, archive));
  model->description = std::move(archive.description);
  STOKER_TRY(model->prepare());
  return Model(std::move(model));
}

}  // namespace

Result<Model> Device::load_model(const std::string& path, const ModelOptions& options) const {
  Result<Model> model = load_archive(impl_, path, options);
  return model ? model : within(fmt::format("cannot load {}", printable(path)), model.error());
}

}  // namespace stoker
