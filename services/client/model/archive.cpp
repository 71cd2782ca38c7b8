#include "services/client/model/archive.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/text.h"
#include "services/client/model/json_member.h"
#include "services/client/model/program.h"
#include "services/client/model/wrapper.h"
#include "services/contracts/device/layout.h"
#include "services/contracts/device/model_frame.h"

namespace stoker::model {
namespace {

constexpr std::string_view kPackages = "data/aotinductor/";
/// The member in which `stoker model build` records what AOTInductor does not.
constexpr const char* kNotes = "extra/stoker.json";
constexpr int kNotesVersion = 1;

Status check_format(const ZipArchive& zip) {
  if (zip.members().contains("data.pkl")) {
    return fail(Code::kUnsupported,
                "it is from torch.save or TorchScript, and needs unpickling; save the model with "
                "torch.export.save");
  }
  if (const auto format = zip.read("archive_format", {64}); !format || *format != "pt2") {
    return fail(Code::kCorrupt, "it is not a .pt2 archive of torch 2.8 or later");
  }
  STOKER_ASSIGN(const std::string version, zip.read("archive_version", {64}));
  if (version != "0") {
    return fail(Code::kUnsupported, "it has archive version {}, and Stoker reads version 0",
                printable(version));
  }
  for (const auto& [name, member] : zip.members()) {
    const std::string file = Path(name).filename();
    if (file.starts_with("custom_obj_") || file.starts_with("opaque_obj_") ||
        file == "weights_config.json") {
      return needs_unpickling(name);
    }
  }
  return {};
}

/// Returns the folder of the archive's only compiled model or, if it has several, of the one named
/// "model". The result is empty if the archive is not a package.
Result<std::string> package_folder(const ZipArchive& zip) {
  std::set<std::string> folders;
  for (const auto& [name, member] : zip.members()) {
    if (const std::size_t end = name.find('/', kPackages.size());
        name.starts_with(kPackages) && end != std::string::npos) {
      folders.insert(name.substr(0, end + 1));
    }
  }
  if (std::string usual = fmt::format("{}model/", kPackages); folders.contains(usual)) {
    return usual;
  }
  if (folders.size() > 1) {
    return fail(Code::kUnsupported, "it holds {} models, and none is named \"model\"",
                folders.size());
  }
  return folders.empty() ? "" : *folders.begin();
}

/// The code is compiled for dynamic sizes of 2 or more, and only some of it is right at 1. If the
/// input's notes do not list those axes, all of them may be 1, as under PyTorch's own loader.
void allow_a_size_of_one(Input& input, const Json& notes) {
  const auto listed = notes.find("may_be_one");
  for (std::size_t axis = 0; axis < input.dimensions.size(); ++axis) {
    if (input.dimensions[axis].least == 2 &&
        (listed == notes.end() || std::count(listed->begin(), listed->end(), Json(axis)) != 0)) {
      input.dimensions[axis].least = 1;
    }
  }
}

Status read_notes(const ZipArchive& zip, Description& package) {
  STOKER_ASSIGN(const Json notes, read_json(zip, kNotes));
  if (notes.at("version") != kNotesVersion) {
    return fail(Code::kUnsupported, "a later release of Stoker built it; upgrade this one");
  }
  package.torch_version = printable(notes.at("torch").get<std::string>());
  package.arguments = notes.at("arguments").dump();
  std::size_t tensors = 0;
  for (const Json& argument : notes.at("arguments")) {
    if (!argument.contains("value") && tensors < package.inputs.size()) {
      Input& input = package.inputs[tensors++];
      input.name = printable(argument.at("name").get<std::string>());
      if (argument.contains("written")) {
        input.is_written = argument.at("written").get<bool>();
      }
      // The generated code ties an input's sizes to the other inputs' only if a kernel reads that
      // input. Take the missing sizes from the notes.
      const auto sizes = argument.value("sizes", std::vector<std::string>());
      for (std::size_t axis = 0; axis < std::min(sizes.size(), input.dimensions.size()); ++axis) {
        if (auto& size = input.dimensions[axis].size; !size) {
          size = Polynomial::parse(sizes[axis]);
        }
      }
      allow_a_size_of_one(input, argument);
    }
  }
  for (const Json& note : notes.value("conditions", Json::array())) {
    STOKER_ASSIGN(Condition condition, Condition::parse(note, package.inputs));
    package.conditions.push_back(std::move(condition));
  }
  return {};
}

Status check_constant(const Constant& constant) {
  const auto damaged = [&] {
    return fail(Code::kCorrupt, "its weight {} does not lie within its bytes",
                printable(constant.name));
  };
  if (constant.dtype.bits == 0 || constant.shape.size() > agent::kMaxModelDimensions ||
      constant.name.size() >= sizeof(agent::PlacedWeight::name)) {
    return fail(Code::kUnsupported,
                "its weight {} has an unknown type, too many dimensions or too long a name",
                printable(constant.name));
  }
  STOKER_ASSIGN(const auto layout, agent::Layout::of(constant.dtype, constant.shape));
  if (constant.strides.size() != constant.shape.size()) {
    return damaged();
  }
  __extension__ using Wide = unsigned __int128;
  Wide last = constant.offset;
  for (std::size_t axis = 0; axis < constant.shape.size() && layout.elements != 0; ++axis) {
    last += static_cast<Wide>(constant.shape[axis] - 1) * constant.strides[axis];
  }
  const uint64_t room = constant.size.count * 8 / constant.dtype.element_bits();
  return layout.elements == 0 || last < room ? Status() : damaged();
}

Status check_weights(const ZipArchive& zip, Description& package) {
  for (Constant& constant : package.constants) {
    if (std::ranges::count(constant.shape, 0) != 0) {
      // An empty tensor takes no room in the blob, even if it views a larger storage.
      constant.size = {};
    }
    package.weights += constant.size;
    STOKER_TRY(package.embeds_weights ? Status() : check_constant(constant));
  }
  if (package.embeds_weights || package.constants.empty()) {
    package.constants.clear();
    return {};
  }
  if (package.blob.empty()) {
    return fail(Code::kUnsupported,
                "it was packaged without its weights; build it with `stoker model build`");
  }
  if (const Bytes stored = zip.members().at(package.blob).size; stored != package.weights) {
    return fail(Code::kCorrupt, "its code needs {} bytes of weights, and it holds {}",
                package.weights.count, stored.count);
  }
  return {};
}

Result<Description> describe_package(const ZipArchive& zip, const std::string& folder) {
  Description package{.is_package = true};
  for (const auto& [name, member] : zip.members()) {
    if (name.starts_with(folder) && name.ends_with(".wrapper.so")) {
      package.library = name;
    } else if (name.starts_with(folder) && name.ends_with(".cubin")) {
      package.cubins.push_back(name);
    }
  }
  if (package.library.empty()) {
    return fail(Code::kUnsupported,
                "it holds no compiled library; build it again without "
                "aot_inductor.package_cpp_only");
  }
  const std::string stem = Path(package.library).replace_extension();
  const auto if_present = [&](const char* suffix) {
    return zip.members().contains(stem + suffix) ? stem + suffix : "";
  };
  package.operators = if_present(".json");
  package.blob = if_present("_weights.blob");

  STOKER_ASSIGN(const Json metadata, read_json(zip, stem + "_metadata.json"));
  const auto text = [&](const char* key) { return printable(metadata.value(key, "")); };
  package.device = text("AOTI_DEVICE_KEY");
  const std::string extensions = text("AOTI_CPU_ISA");
  package.processor =
      trim(text("AOTI_MACHINE") + " " + (extensions != "INVALID_VEC_ISA" ? extensions : ""));
  package.gpu = package.device == "cuda" ? "sm_" + text("AOTI_COMPUTE_CAPABILITY") : "";

  STOKER_ASSIGN(const std::string source, zip.read(stem + ".cpp", kLargestText));
  STOKER_TRY(read_wrapper(source, package));
  if (zip.members().contains(kNotes)) {
    STOKER_TRY(read_notes(zip, package));
  } else {
    for (Input& input : package.inputs) {
      allow_a_size_of_one(input, Json::object());
    }
  }
  for (const Input& input : package.inputs) {
    if (!input.on_device || input.dimensions.size() > agent::kMaxModelDimensions) {
      return fail(Code::kUnsupported,
                  "its input {} is not on the model's device, or has more than {} dimensions",
                  input.name, agent::kMaxModelDimensions);
    }
  }
  STOKER_TRY(check_weights(zip, package));
  return package;
}

}  // namespace

Result<Archive> open_archive(const Path& path) {
  STOKER_ASSIGN(ZipArchive zip, ZipArchive::open(path));
  STOKER_TRY(check_format(zip));
  STOKER_ASSIGN(const std::string folder, package_folder(zip));
  try {
    STOKER_ASSIGN(Description description,
                  folder.empty() ? describe_program(zip) : describe_package(zip, folder));
    return Archive{std::move(zip), std::move(description)};
  } catch (const Json::exception& problem) {
    return fail(Code::kCorrupt, "its JSON is damaged, or of an unknown kind: {}",
                printable(problem.what()));
  }
}

Status check_runs_models(std::string_view target) {
  if (target != "cpu" && !target.starts_with("sm_")) {
    return fail(Code::kUnsupported, "models run on a CPU or with CUDA, and this device is {}",
                target);
  }
  return {};
}

Status check_device(const Description& package, std::string_view target) {
  const std::string& built = package.gpu.empty() ? package.device : package.gpu;
  if (built != target) {
    return fail(Code::kUnsupported,
                "it was built for {}, and this device is {}; build it again for this one", built,
                target);
  }
  return {};
}

Status check_processor(const Description& package, std::string_view processor) {
  const auto present = split_outside_brackets(processor, ' ');
  for (const std::string_view needed : split_outside_brackets(package.processor, ' ')) {
    if (std::ranges::count(present, needed) == 0) {
      return fail(Code::kUnsupported,
                  "it was built for {}, and the agent's processor is {}; build it again there with "
                  "`stoker model build`",
                  package.processor, processor);
    }
  }
  return {};
}

}  // namespace stoker::model
