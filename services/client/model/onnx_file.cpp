#include "services/client/model/onnx_file.h"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <set>

#include "common/text.h"
#include "services/client/model/protobuf_message.h"
#include "services/contracts/device/model_frame.h"
#include "services/contracts/device/onnx_types.h"

namespace stoker::model {
namespace {

/// Protocol Buffers allow no more. A larger model keeps its weights in other files.
constexpr Bytes kLargestOnnxFile = gibibytes(2);
constexpr int kDeepestSubgraph = 32;

// The numbers of the fields of onnx.proto that are read, each behind the name of its message.
constexpr uint32_t kModelIrVersion = 1;
constexpr uint32_t kModelProducer = 2;
constexpr uint32_t kModelProducerVersion = 3;
constexpr uint32_t kModelGraph = 7;
constexpr uint32_t kModelOpsets = 8;
constexpr uint32_t kModelFunctions = 25;
constexpr uint32_t kOpsetDomain = 1;
constexpr uint32_t kOpsetVersion = 2;
constexpr uint32_t kFunctionNodes = 7;
constexpr uint32_t kGraphNodes = 1;
constexpr uint32_t kGraphInitializers = 5;
constexpr uint32_t kGraphInputs = 11;
constexpr uint32_t kGraphOutputs = 12;
constexpr uint32_t kNodeAttributes = 5;
constexpr std::array kAttributeTensors{5U, 10U};
constexpr std::array kAttributeGraphs{6U, 11U};
constexpr std::array kTensorContents{4U, 5U, 7U, 9U, 10U, 11U};
constexpr uint32_t kTensorName = 8;
constexpr uint32_t kTensorExternalData = 13;
constexpr uint32_t kTensorIsExternal = 14;
constexpr uint32_t kEntryKey = 1;
constexpr uint32_t kEntryValue = 2;
constexpr uint32_t kValueName = 1;
constexpr uint32_t kValueType = 2;
constexpr uint32_t kTypeTensor = 1;
constexpr uint32_t kTensorTypeElement = 1;
constexpr uint32_t kTensorTypeShape = 2;
constexpr uint32_t kShapeDimensions = 1;
constexpr uint32_t kDimensionSize = 1;
constexpr uint32_t kDimensionName = 2;

/// Counts a tensor's bytes, or notes the file that holds them.
Status note_weight(const ProtobufMessage& tensor, OnnxFile& file) {
  for (const uint32_t field : kTensorContents) {
    file.description.weights += Bytes{tensor.text(field).value_or("").size()};
  }
  if (tensor.integer(kTensorIsExternal) != 1) {
    return {};
  }
  STOKER_ASSIGN(const auto entries, tensor.messages(kTensorExternalData));
  std::map<std::string_view, std::string_view> place;
  for (const ProtobufMessage& entry : entries) {
    place[entry.text(kEntryKey).value_or("")] = entry.text(kEntryValue).value_or("");
  }
  const std::string name = Path(place["location"]).lexically_normal();
  if (name.empty() || name.starts_with('.') || name.find('/') != std::string::npos ||
      printable(name) != name) {
    return fail(Code::kUnsupported,
                "it keeps weights in \"{}\", and Stoker reads only files in the model's own folder",
                printable(place["location"]));
  }
  const auto number = [&](std::string_view key) {
    return static_cast<uint64_t>(std::max<int64_t>(parse_integer(place[key]).value_or(0), 0));
  };
  Bytes& needed = file.data_files[name];
  needed = std::max(needed, Bytes{number("offset") + number("length")});
  return {};
}

/// Finds the weights of a graph or a function, whose nodes are in the field `nodes_field`, and
/// those of the graphs within it.
Status find_weights(const ProtobufMessage& body, uint32_t nodes_field, int depth, OnnxFile& file) {
  if (depth > kDeepestSubgraph) {
    return fail(Code::kUnsupported, "its graphs nest more than {} deep", kDeepestSubgraph);
  }
  const auto note_all = [&](const ProtobufMessage& holder, uint32_t field) -> Status {
    STOKER_ASSIGN(const auto tensors, holder.messages(field));
    for (const ProtobufMessage& tensor : tensors) {
      STOKER_TRY(note_weight(tensor, file));
    }
    return {};
  };
  STOKER_TRY(nodes_field == kGraphNodes ? note_all(body, kGraphInitializers) : Status());
  STOKER_ASSIGN(const auto nodes, body.messages(nodes_field));
  for (const ProtobufMessage& node : nodes) {
    STOKER_ASSIGN(const auto attributes, node.messages(kNodeAttributes));
    for (const ProtobufMessage& attribute : attributes) {
      for (const uint32_t field : kAttributeTensors) {
        STOKER_TRY(note_all(attribute, field));
      }
      for (const uint32_t field : kAttributeGraphs) {
        STOKER_ASSIGN(const auto graphs, attribute.messages(field));
        for (const ProtobufMessage& graph : graphs) {
          STOKER_TRY(find_weights(graph, kGraphNodes, depth + 1, file));
        }
      }
    }
  }
  return {};
}

Dimension read_onnx_dimension(const ProtobufMessage& dimension) {
  if (const int64_t size = dimension.integer(kDimensionSize).value_or(-1); size >= 0) {
    return {.size = Polynomial(size), .stride = {}};
  }
  // Dimensions with one name are equal. Exporters also write "?" or a formula, which says nothing
  // that can be relied on.
  const std::string_view name = dimension.text(kDimensionName).value_or("");
  const bool is_name = !name.empty() && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_';
  });
  return is_name ? Dimension{.size = Polynomial::symbol(name), .stride = {}} : Dimension{};
}

/// Reads an input or an output, which `role` names. Only an input needs a shape.
Result<Input> read_onnx_value(const ProtobufMessage& value, std::string_view role) {
  Input input{.name = printable(value.text(kValueName).value_or("")),
              .dimensions = {},
              .is_written = false};
  STOKER_ASSIGN(const ProtobufMessage type, value.message(kValueType));
  STOKER_ASSIGN(const ProtobufMessage tensor, type.message(kTypeTensor));
  const auto element = static_cast<uint64_t>(tensor.integer(kTensorTypeElement).value_or(0));
  if (element >= agent::kOnnxTypes.size() || agent::kOnnxTypes.at(element).bits == 0) {
    return fail(Code::kUnsupported,
                "its {} {} is not a tensor of numbers, and Stoker passes no strings, sequences, "
                "maps or 4-bit types",
                role, input.name);
  }
  input.dtype = agent::kOnnxTypes.at(element);
  STOKER_ASSIGN(const ProtobufMessage shape, tensor.message(kTensorTypeShape));
  STOKER_ASSIGN(const auto dimensions, shape.messages(kShapeDimensions));
  if ((role == "input" && !tensor.text(kTensorTypeShape)) ||
      dimensions.size() > agent::kMaxModelDimensions) {
    return fail(Code::kUnsupported, "its {} {} has no shape, or more than {} dimensions", role,
                input.name, agent::kMaxModelDimensions);
  }
  std::ranges::transform(dimensions, std::back_inserter(input.dimensions), read_onnx_dimension);
  return input;
}

Status read_onnx_signature(const ProtobufMessage& graph, Description& description) {
  STOKER_ASSIGN(const auto initializers, graph.messages(kGraphInitializers));
  std::set<std::optional<std::string_view>> weights;
  for (const ProtobufMessage& tensor : initializers) {
    weights.insert(tensor.text(kTensorName));
  }
  STOKER_ASSIGN(const auto inputs, graph.messages(kGraphInputs));
  for (const ProtobufMessage& value : inputs) {
    // Older models list their weights among their inputs.
    if (!weights.contains(value.text(kValueName))) {
      STOKER_ASSIGN(description.inputs.emplace_back(), read_onnx_value(value, "input"));
    }
  }
  STOKER_ASSIGN(const auto outputs, graph.messages(kGraphOutputs));
  for (const ProtobufMessage& value : outputs) {
    STOKER_ASSIGN(const Input output, read_onnx_value(value, "output"));
    description.output_names.push_back(output.name);
  }
  description.outputs = description.output_names.size();
  return {};
}

}  // namespace

bool is_onnx(const Path& path) {
  const std::string suffix = lower_case(path.extension().native());
  std::error_code ignored;
  // A model begins with the tag of its version field.
  return suffix == ".onnx" ||
         (suffix != ".pt2" && std::filesystem::is_regular_file(path, ignored) &&
          std::ifstream(path).get() == kModelIrVersion << 3U);
}

Result<OnnxFile> parse_onnx(std::string bytes) {
  OnnxFile file{std::move(bytes), {}, {}};
  STOKER_ASSIGN(const ProtobufMessage model, ProtobufMessage::parse(file.bytes));
  STOKER_ASSIGN(const ProtobufMessage graph, model.message(kModelGraph));
  STOKER_ASSIGN(const auto opsets, model.messages(kModelOpsets));
  if (!model.integer(kModelIrVersion) || opsets.empty() || graph.texts(kGraphOutputs).empty()) {
    return fail(Code::kCorrupt,
                "it has no version, operator set or output, so it is truncated or is not an ONNX "
                "model");
  }
  Description& description = file.description;
  description.is_onnx = true;
  description.producer =
      printable(trim(fmt::format("{} {}", model.text(kModelProducer).value_or(""),
                                 model.text(kModelProducerVersion).value_or(""))));
  for (const ProtobufMessage& opset : opsets) {
    if (const auto domain = opset.text(kOpsetDomain).value_or("");
        domain.empty() || domain == "ai.onnx") {
      description.opset = opset.integer(kOpsetVersion).value_or(0);
    }
  }
  STOKER_TRY(read_onnx_signature(graph, description));
  STOKER_TRY(find_weights(graph, kGraphNodes, 0, file));
  STOKER_ASSIGN(const auto functions, model.messages(kModelFunctions));
  for (const ProtobufMessage& function : functions) {
    STOKER_TRY(find_weights(function, kFunctionNodes, 0, file));
  }
  return file;
}

Result<OnnxFile> read_onnx(const Path& path) {
  STOKER_ASSIGN(std::string bytes, read_file(local_file_system(), path, kLargestOnnxFile));
  STOKER_ASSIGN(OnnxFile file, parse_onnx(std::move(bytes)));
  for (const auto& [name, needed] : file.data_files) {
    const Result<FileInfo> found = local_file_system().info(path.parent_path() / name);
    if (!found) {
      return within(fmt::format("it needs its weights beside it, in {}", name), found.error());
    }
    if (found->size < needed) {
      return fail(Code::kCorrupt, "it needs {} bytes of weights in {}, which holds {}",
                  needed.count, name, found->size.count);
    }
    file.description.weights += found->size;
  }
  return file;
}

}  // namespace stoker::model
