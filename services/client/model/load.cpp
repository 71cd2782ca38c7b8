// Loading a model. `load_archive` opens a .pt2 file, builds it if it is an exported program, checks
// that the package suits the device, and uploads its code and weights to the agent. `load_onnx`
// uploads an ONNX model's files as they are, and finds an execution provider for it.
#include "common/files/temporary_directory.h"
#include "common/text.h"
#include "services/client/device/checked_launch.h"
#include "services/client/model/build.h"
#include "services/client/model/loaded_model.h"
#include "services/client/model/onnx_file.h"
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

Status append_in_parts(Model::Impl& model, const std::string& file, ByteView bytes) {
  while (!bytes.empty()) {
    const ByteView part = bytes.first(std::min<std::size_t>(bytes.size(), kUploadPart.count));
    STOKER_TRY(append(model, file, part));
    bytes = bytes.subspan(part.size());
  }
  return {};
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
  return append_in_parts(model, agent::kModelWeightList, std::as_bytes(std::span(weights)));
}

/// Makes an empty model in the agent, and returns the agent's processor.
Result<std::string> open_in_agent(Model::Impl& model, bool is_onnx) {
  rpc::Request<schema::AgentOpenModel> request;
  request->setName(model.name);
  request->setIsOnnx(is_onnx);
  STOKER_ASSIGN(const auto opened, model.device->session->ask<schema::AgentOpenModel>(request));
  model.handle = agent::own_kernel(model.device->session, opened->getHandle());
  return std::string(rpc::view(opened->getProcessor()));
}

Status load_archive(Model::Impl& model, const Path& path) {
  const Device::Impl& device = *model.device;
  STOKER_TRY(model::check_runs_models(device.info.target));
  STOKER_ASSIGN(Archive archive, open_package(path, device));
  STOKER_TRY(model::check_device(archive.description, device.info.target));
  STOKER_ASSIGN(const std::string processor, open_in_agent(model, /*is_onnx=*/false));
  STOKER_TRY(model::check_processor(archive.description, processor));
  STOKER_TRY(upload_package(model, archive));
  model.description = std::move(archive.description);
  return model.prepare();
}

Status upload_file(Model::Impl& model, const Path& path) {
  STOKER_ASSIGN(const auto file,
                local_file_system().open(path, OpenMode::kRead, Caching::kBuffered));
  std::vector<std::byte> part(kUploadPart.count);
  for (uint64_t offset = 0;; offset += part.size()) {
    STOKER_ASSIGN(const std::size_t count, file->read_at(offset, part));
    STOKER_TRY(append(model, path.filename(), std::span(part).first(count)));
    if (count < part.size()) {
      return {};
    }
  }
}

/// Has the executor load an ONNX model for the execution provider of its own device.
Status prepare_with_own_provider(Model::Impl& model) {
  const DeviceInfo& device = model.device->info;
  if (!device.name.starts_with("cpu:") && !device.name.starts_with("cuda:")) {
    return fail(Code::kUnsupported, "ONNX Runtime has no execution provider for {}", device.name);
  }
  model.engine = device.name.starts_with("cpu:") ? agent::ModelEngine::kOnnxOnCpu
                                                 : agent::ModelEngine::kOnnxOnCuda;
  return model.prepare();
}

/// Tries the device's own provider, and then the CPU's if the list of devices goes on to one.
Status choose_provider(Model::Impl& model) {
  Status own = prepare_with_own_provider(model);
  const DeviceInfo& device = model.device->info;
  if (own || model.engine == agent::ModelEngine::kOnnxOnCpu) {
    return own;
  }
  const Code code = own.error().code;
  if (code == Code::kCancelled || code == Code::kCorrupt || code == Code::kUnavailable) {
    return own;
  }
  // The model stays in this device's executor, so only a CPU of the same host can stand in.
  const auto host_of = [](const std::string& name) {
    return name.substr(std::min(name.find('@'), name.size()));
  };
  std::map<std::string, std::string> passed_over{{device.name, own.error().message}};
  for (const std::string& name : model.device->later_choices) {
    const std::string kind = lower_case(trim(name.substr(0, name.find_first_of(":@"))));
    if (kind == "cpu" && host_of(name) == host_of(device.name)) {
      model.passed_over.merge(passed_over);
      model.engine = agent::ModelEngine::kOnnxOnCpu;
      return model.prepare();
    }
    passed_over.emplace(
        name, fmt::format("a model of {} can fall back only to its host's CPU", device.name));
  }
  return fail(code, R"({}; to fall back to the CPU, open the devices ["{}", "cpu{}"])",
              own.error().message, device.name, host_of(device.name));
}

Status load_onnx(Model::Impl& model, const Path& path) {
  STOKER_ASSIGN(model::OnnxFile file, model::read_onnx(path));
  STOKER_TRY(open_in_agent(model, /*is_onnx=*/true));
  STOKER_TRY(append_in_parts(model, agent::kOnnxModel, bytes_of(file.bytes)));
  for (const auto& [name, needed] : file.data_files) {
    STOKER_TRY(upload_file(model, path.parent_path() / name));
  }
  model.description = std::move(file.description);
  return choose_provider(model);
}

Result<Model> load_any_model(const std::shared_ptr<Device::Impl>& device, const Path& path,
                             const ModelOptions& options) {
  STOKER_TRY(device->session->check());
  auto model = std::make_shared<Model::Impl>();
  model->device = device;
  model->name = printable(path.filename().native());
  model->passed_over = device->passed_over;
  STOKER_ASSIGN(model->timeout_ms, agent::encode_timeout(*device, options.timeout));
  STOKER_TRY(model::is_onnx(path) ? load_onnx(*model, path) : load_archive(*model, path));
  return Model(std::move(model));
}

}  // namespace

Result<Model> Device::load_model(const std::string& path, const ModelOptions& options) const {
  Result<Model> model = load_any_model(impl_, path, options);
  return model ? model : within(fmt::format("cannot load {}", printable(path)), model.error());
}

}  // namespace stoker
