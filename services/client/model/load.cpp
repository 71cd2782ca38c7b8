// Loading a model. `load_archive` opens the file, builds it if it is an exported program, checks
// that the package suits the device, and uploads its code and weights to the agent.
#include "common/files/temporary_directory.h"
#include "common/text.h"
#include "services/client/device/checked_launch.h"
#include "services/client/model/build.h"
#include "services/client/model/loaded_model.h"
#include "services/client/model/weights.h"
#include "services/rpc/await.h"

namespace stoker {
namespace {

using model::Archive;

constexpr Bytes kUploadPart = mebibytes(4);

/// Opens the package at `path` or, if that is an exported program, the package built from it.
Result<Archive> open_package(const Path& path, const Device::Impl& device) {
  STOKER_ASSIGN(Archive archive, model::open_archive(path));
  if (archive.description.is_package) {
    return archive;
  }
  // The folder is deleted on return, but the archive keeps the package open.
  STOKER_ASSIGN(const auto folder, TemporaryDirectory::create());
  STOKER_TRY(
      model::build_package(device.stack, path, device.info.target, folder.path() / "package.pt2"));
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
  agent::WeightListHeader header;
  package.torch_version.copy(header.torch_version.data(), header.torch_version.size() - 1);
  STOKER_TRY(append(model, agent::kModelWeightList, std::as_bytes(std::span(&header, 1))));
  for (ByteView left = std::as_bytes(std::span(weights)); !left.empty();) {
    const ByteView part = left.first(std::min<std::size_t>(left.size(), kUploadPart.count));
    STOKER_TRY(append(model, agent::kModelWeightList, part));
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
