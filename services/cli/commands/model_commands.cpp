#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "common/text.h"
#include "services/cli/commands/commands.h"
#include "services/cli/json.h"
#include "services/cli/progress.h"
#include "services/client/model/archive.h"
#include "services/client/model/build.h"
#include "services/client/model/npy.h"
#include "services/client/model/onnx_file.h"
#include "services/contracts/compile/cuda_bundle.h"
#include "stoker/device.h"

namespace stoker::cli {
namespace {

constexpr Bytes kLargestInput = gibibytes(16);

struct ModelArguments {
  std::string file;
  bool as_json = false;
  std::vector<std::string> devices{"cpu"};
  std::vector<std::string> inputs;
  std::string target;
  std::string output;
};

Result<model::Description> describe_model_file(const std::string& file) {
  const auto description_of = [&](auto opened) -> Result<model::Description> {
    if (!opened) {
      return within("cannot read " + printable(file), opened.error());
    }
    return std::move(opened->description);
  };
  return model::is_onnx(file) ? description_of(model::read_onnx(file))
                              : description_of(model::open_archive(file));
}

void print_model_as_json(const model::Description& model) {
  Json inputs = Json::array();
  for (const model::Input& input : model.inputs) {
    Json shape = Json::array();
    for (const model::Dimension& dimension : input.dimensions) {
      const auto fixed = dimension.size ? dimension.size->evaluate() : std::nullopt;
      shape.push_back(
          fixed ? Json(*fixed)
                : Json{{"size", or_null(dimension.size ? dimension.size->describe() : "")},
                       {"min", dimension.least},
                       {"max", dimension.most != model::Dimension().most ? Json(dimension.most)
                                                                         : Json()}});
    }
    inputs.push_back(
        {{"name", input.name}, {"dtype", data_type_name(input.dtype)}, {"shape", shape}});
  }
  Json report{{"kind", model.is_onnx      ? "onnx"
                       : model.is_package ? "package"
                                          : "program"},
              {"device", or_null(model.device)},
              {"gpu", or_null(model.gpu)},
              {"processor", or_null(model.processor)},
              {"torch", or_null(model.torch_version)},
              {"inputs", inputs},
              {"outputs", model.outputs},
              {"weight_bytes", model.weights.count},
              {"shares_weights", !model.embeds_weights && !model.is_onnx}};
  if (model.is_onnx) {
    report["producer"] = or_null(model.producer);
    report["opset"] = model.opset;
    report["output_names"] = model.output_names;
  }
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_model(const model::Description& model) {
  const auto row = [](std::string_view name, std::string_view value) {
    fmt::print("{:<9}{}\n", name, value);
  };
  if (model.is_onnx) {
    row("kind", fmt::format("an ONNX model of operator set {}", model.opset));
    row("made by", model.producer.empty() ? "not recorded" : model.producer);
  } else {
    row("kind", model.is_package ? "an AOTInductor package"
                                 : "an exported program, which `stoker model build` compiles");
    row("device", trim(model.device + " " + model.gpu));
    if (model.is_package) {
      row("host", model.processor);
    }
    row("torch", model.torch_version.empty() ? "not recorded" : model.torch_version);
  }
  for (const model::Input& input : model.inputs) {
    row("input", fmt::format("{}: {}", input.name, input.describe()));
  }
  row("outputs", model.is_onnx ? fmt::format("{}", fmt::join(model.output_names, ", "))
                               : std::to_string(model.outputs));
  row("weights",
      fmt::format("{}{}", model.weights,
                  model.embeds_weights ? ", in its library: each client has a copy" : ""));
}

Result<int> inspect(const ModelArguments& options) {
  STOKER_ASSIGN(const auto model, describe_model_file(options.file));
  options.as_json ? print_model_as_json(model) : print_model(model);
  return 0;
}

Result<model::Array> read_input(const std::string& file) {
  STOKER_ASSIGN(std::string bytes, read_file(local_file_system(), file, kLargestInput));
  Result<model::Array> array = model::parse_npy(std::move(bytes));
  if (!array) {
    return within("cannot read " + printable(file), array.error());
  }
  return array;
}

/// NumPy has no bfloat16, so that is written as float32, of which it is the upper half.
Status write_output(const Tensor& tensor, const Path& file) {
  const bool widens = tensor.dtype() == dlpack::DataType{dlpack::TypeCode::kBfloat, 16, 1};
  STOKER_ASSIGN(
      std::string bytes,
      model::npy_header(widens ? dlpack::data_type_of<float>() : tensor.dtype(), tensor.shape()));
  const std::size_t size = tensor.size_bytes();
  const std::size_t start = bytes.size();
  bytes.resize(start + (widens ? 2 * size : size));
  const std::span data = std::as_writable_bytes(std::span(bytes)).subspan(start);
  STOKER_TRY(tensor.copy_to(data.last(size)));
  for (std::size_t at = 0; widens && at < size; at += 2) {
    const std::array<std::byte, 4> wide{{{}, {}, data[size + at], data[size + at + 1]}};
    std::ranges::copy(wide, &data[2 * at]);
  }
  STOKER_TRY(local_file_system().make_directories(file.parent_path()));
  return local_file_system().replace(file, bytes_of(bytes), Durability::kUnsynced);
}

/// Reads the inputs before loading the model, so that a bad file is reported without a long build.
Result<std::vector<Tensor>> load_and_call(const ModelArguments& options,
                                          std::map<std::string, std::string>& passed_over) {
  std::vector<model::Array> arrays;
  for (const std::string& file : options.inputs) {
    STOKER_ASSIGN(arrays.emplace_back(), read_input(file));
  }
  std::vector<dlpack::Tensor> inputs(arrays.size());
  std::ranges::transform(arrays, inputs.begin(), &model::Array::view);
  ProgressLine progress("loading the model, and building it if it is an exported program");
  STOKER_ASSIGN(const Device device, options.devices.size() == 1
                                         ? Device::open(options.devices[0])
                                         : Device::open_first(options.devices));
  STOKER_ASSIGN(const Model model, device.load_model(options.file));
  passed_over = model.passed_over();
  progress.set("running the model");
  // A model on a GPU takes only inputs that are already there.
  std::vector<Tensor> placed;
  for (std::size_t i = 0; i < inputs.size() && device.info().target != "cpu"; ++i) {
    STOKER_ASSIGN(Tensor copy, device.tensor(inputs[i]));
    inputs[i] = placed.emplace_back(std::move(copy)).describe();
  }
  return model.run(inputs);
}

Result<int> run_model(const ModelArguments& options) {
  std::map<std::string, std::string> passed_over;
  STOKER_ASSIGN(const auto outputs, load_and_call(options, passed_over));
  for (const auto& [device, reason] : passed_over) {
    fmt::print(stderr, "stoker: passed over {}: {}\n", printable(device), reason);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    if (output.dtype().code == dlpack::TypeCode::kOpaqueHandle) {
      fmt::print("output {}: None\n", i);
      continue;
    }
    const Path file = Path(options.output) / fmt::format("{}.npy", i);
    if (const Status written = options.output.empty() ? Status() : write_output(output, file);
        !written) {
      return within(fmt::format("cannot write output {}", i), written.error());
    }
    fmt::print("output {}: {}[{}]{}\n", i, data_type_name(output.dtype()),
               fmt::join(output.shape(), ", "),
               options.output.empty() ? "" : ", in " + printable(file.native()));
  }
  return 0;
}

/// Checks the archive and the target, and then replaces this process with the Python builder.
Result<int> build_model(const ModelArguments& options) {
  STOKER_ASSIGN(const auto model, describe_model_file(options.file));
  if (model.is_onnx) {
    return fail(Code::kInvalidArgument, "{} is an ONNX model, which needs no build",
                printable(options.file));
  }
  if (model.is_package) {
    return fail(Code::kInvalidArgument,
                "{} is a package already; build from what torch.export.save wrote",
                printable(options.file));
  }
  const std::string target = lower_case(options.target.empty() ? model.device : options.target);
  if (target != "cpu" && !(target.starts_with("sm_") && compile::check_target(target))) {
    return fail(Code::kInvalidArgument,
                R"(a model's --target is "cpu" or a GPU such as "sm_90", and not "{}")",
                printable(target));
  }
  return become_python("model build", model::kBuildModule, {options.file, target, options.output});
}

}  // namespace

void add_model_commands(Commands& commands) {
  const auto options = std::make_shared<ModelArguments>();
  CLI::App& group = commands.group(
      "model", "Inspect, build and run the .pt2 archives of torch.export, and ONNX models",
      "stoker model inspect net.pt2");
  const auto add = [&](const char* name, const char* purpose, const char* example,
                       Result<int> (*action)(const ModelArguments&)) -> CLI::App& {
    CLI::App& command = commands.add(
        name, purpose, example, [options, action] { return action(*options); }, &group);
    command.add_option("FILE", options->file, "The model's file")->required();
    return command;
  };

  add("inspect", "Show what a model takes and what it was built for",
      "stoker model inspect net.pt2 --json", inspect)
      .add_flag("--json", options->as_json, "Report as JSON");

  CLI::App& building =
      add("build", "Compile an exported program into a package, once for a cluster",
          "stoker model build net.pt2 -o net-cpu.pt2", build_model);
  building.add_option("--target", options->target,
                      "cpu, or a GPU such as sm_90; a program exported on a CPU needs none");
  building.add_option("-o,--output", options->output, "Where to write the package")
      ->required()
      ->type_name("FILE");

  CLI::App& running = add("run", "Call a model once on the agent",
                          "stoker model run net-cpu.pt2 --input x.npy -o results", run_model);
  running.add_option("--input", options->inputs, "Each input in turn, as numpy.save writes it")
      ->type_name("FILE")
      ->allow_extra_args(false);
  running
      .add_option("--device", options->devices,
                  "Such as cuda:0, or cuda,cpu for the first that works")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->capture_default_str();
  running
      .add_option("-o,--output", options->output,
                  "A folder for the outputs, as 0.npy, 1.npy and so on; bfloat16 becomes float32")
      ->type_name("FOLDER");
}

}  // namespace stoker::cli
