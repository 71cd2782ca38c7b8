#include "services/client/model/program.h"

#include <algorithm>
#include <set>

#include "services/client/model/json_member.h"
#include "services/contracts/dtype.h"

namespace stoker::model {
namespace {

Result<dlpack::DataType> data_type_numbered(int number) {
  const Dtype* const found = find_exported_dtype(number);
  if (found == nullptr || !found->dlpack) {
    return fail(Code::kUnsupported, "an input has data type {}, which Stoker does not know",
                number);
  }
  return *found->dlpack;
}

Dimension read_dimension(const Json& size, const Json& ranges) {
  if (size.contains("as_int")) {
    return {.size = Polynomial(size.at("as_int").get<int64_t>())};
  }
  // The size is a SymPy expression. Only a plain symbol is read here, which is enough for
  // `inspect`, since a program is compiled before any input is checked.
  constexpr std::string_view kOpening = "Symbol('";
  const auto text = size.at("as_expr").at("expr_str").get<std::string>();
  const std::string symbol =
      text.starts_with(kOpening)
          ? text.substr(kOpening.size(), text.find('\'', kOpening.size()) - kOpening.size())
          : "";
  Dimension dimension{.size = Polynomial::parse(symbol), .least = 1};
  if (const auto range = ranges.find(symbol); range != ranges.end()) {
    if (const Json& least = range->at("min_val"); least.is_number_integer() && least > 2) {
      dimension.least = least;
    }
    if (const Json& most = range->at("max_val"); most.is_number_integer()) {
      dimension.most = most;
    }
  }
  return dimension;
}

/// Adds to the program's total the sizes of the tensors that the config file `list` names.
Status add_weights(const ZipArchive& zip, const std::string& folder, const char* list,
                   Description& program) {
  STOKER_ASSIGN(const Json config, read_json(zip, folder + list));
  std::set<std::string> counted;
  for (const auto& [name, weight] : config.at("config").items()) {
    if (weight.at("use_pickle") != false) {
      return needs_unpickling(name);
    }
    const auto member = zip.members().find(folder + weight.at("path_name").get<std::string>());
    if (member == zip.members().end()) {
      return fail(Code::kCorrupt, "its weight {} is missing", printable(name));
    }
    program.weights += counted.insert(member->first).second ? member->second.size : Bytes{};
  }
  return {};
}

}  // namespace

Result<Description> describe_program(const ZipArchive& zip) {
  if (!zip.members().contains("models/model.json")) {
    return fail(Code::kCorrupt, "it holds neither a package nor a program named \"model\"");
  }
  for (const char* pickled : {"data/weights/model.pt", "data/constants/model.pt"}) {
    if (zip.members().contains(pickled)) {
      return needs_unpickling(pickled);
    }
  }
  STOKER_ASSIGN(const Json root, read_json(zip, "models/model.json"));
  const Json& module = root.at("graph_module");
  Description program{.device = "cpu", .torch_version = printable(root.value("torch_version", ""))};
  for (const Json& spec : module.at("signature").at("input_specs")) {
    if (!spec.contains("user_input") || !spec["user_input"].at("arg").contains("as_tensor")) {
      continue;
    }
    const auto name = spec["user_input"]["arg"]["as_tensor"].at("name").get<std::string>();
    const Json& tensor = module.at("graph").at("tensor_values").at(name);
    Input& input = program.inputs.emplace_back(Input{.name = printable(name)});
    STOKER_ASSIGN(input.dtype, data_type_numbered(tensor.at("dtype").get<int>()));
    for (const Json& size : tensor.at("sizes")) {
      input.dimensions.push_back(read_dimension(size, root.at("range_constraints")));
    }
    if (const auto device = tensor.at("device").at("type").get<std::string>(); device != "cpu") {
      program.device = printable(device);
    }
  }
  for (const Json& spec : module.at("signature").at("output_specs")) {
    program.outputs += spec.contains("user_output") ? 1 : 0;
  }
  STOKER_TRY(add_weights(zip, "data/weights/", "model_weights_config.json", program));
  STOKER_TRY(add_weights(zip, "data/constants/", "model_constants_config.json", program));
  return program;
}

}  // namespace stoker::model
