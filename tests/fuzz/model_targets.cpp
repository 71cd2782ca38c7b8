#include <zip.h>

#include <algorithm>

#include "services/client/model/archive.h"
#include "services/client/model/npy.h"
#include "services/client/model/onnx_file.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

using namespace model;

/// Calls it with the smallest sizes that each dimension allows alone.
void exercise(const Description& model) {
  std::vector<std::vector<int64_t>> shapes;
  std::vector<dlpack::Tensor> views;
  for (const Input& input : model.inputs) {
    expect(input.describe().ends_with(']'), "an input can be described");
    std::vector<int64_t>& shape = shapes.emplace_back();
    int64_t elements = 1;
    for (const Dimension& dimension : input.dimensions) {
      const auto fixed = dimension.size ? dimension.size->evaluate() : std::nullopt;
      shape.push_back(std::max<int64_t>(fixed.value_or(dimension.least), 1));
      if (__builtin_mul_overflow(elements, shape.back(), &elements)) {
        return;
      }
    }
    views.push_back(
        {.ndim = static_cast<int32_t>(shape.size()), .dtype = input.dtype, .shape = shape.data()});
  }
  const auto strides = check_inputs(model.inputs, views);
  expect(strides ? strides->size() == views.size() : strides.error().code == Code::kInvalidArgument,
         "inputs are taken or refused");
}

bool opens(const Path& file) {
  const auto archive = open_archive(file);
  if (archive) {
    exercise(archive->description);
    for (const Constant& constant : archive->description.constants) {
      expect(constant.size <= archive->zip.members().at(archive->description.blob).size &&
                 constant.shape.size() == constant.strides.size(),
             "a weight lies within the blob");
    }
  }
  return archive.ok();
}

/// Members as text, each behind a line of "@" and its name, so that no checksum is in the way.
Path zip_up(std::string_view members) {
  Path file = scratch() / "members.pt2";
  zip_t* const zip = ::zip_open(file.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  while (members.starts_with('@')) {
    const std::string_view member = members.substr(0, members.find("\n@"));
    members.remove_prefix(std::min(members.size(), member.size() + 1));
    const std::size_t end = std::min(member.find('\n'), member.size());
    const std::string_view data = member.substr(std::min(end + 1, member.size()));
    zip_source_t* const source = ::zip_source_buffer(zip, data.data(), data.size(), 0);
    if (::zip_file_add(zip, fmt::format("m/{}", member.substr(1, end - 1)).c_str(), source, 0) <
        0) {
      ::zip_source_free(source);
    }
  }
  expect(::zip_close(zip) == 0, "an archive can be written");
  return file;
}

bool model_members(std::string_view input) { return opens(zip_up(input)); }

bool model_zip(std::string_view input) {
  write_file(scratch() / "model.pt2", input);
  return opens(scratch() / "model.pt2");
}

std::string zip_seed() {
  const Path file = zip_up(R"(@archive_format
pt2
@archive_version
0
@data/aotinductor/model/a.wrapper.so
@data/aotinductor/model/a.wrapper_metadata.json
{"AOTI_DEVICE_KEY": "cpu"}
@data/aotinductor/model/a.wrapper.cpp
: AOTInductorModelBase(0, 0, 0, device, folder, true) {)");
  return must(read_file(local_file_system(), file, kibibytes(64)));
}

bool npy(std::string_view input) {
  auto array = parse_npy(std::string(input));
  if (array) {
    const auto again = must(parse_npy(must(npy_header(array->dtype, array->shape)) + array->data));
    expect(again.dtype == array->dtype && again.shape == array->shape && again.data == array->data,
           "an array is written as it was read");
  }
  return array.ok();
}

std::string npy_seed() {
  return must(npy_header(dlpack::data_type_of<float>(), std::vector<int64_t>{2, 3})) +
         std::string(24, 'x');
}

bool onnx(std::string_view input) {
  const auto file = parse_onnx(std::string(input));
  if (file) {
    exercise(file->description);
    for (const auto& [name, needed] : file->data_files) {
      expect(Path(name).filename() == name && name != "..", "weights lie beside the model");
    }
  }
  return file.ok();
}

/// A model with an input float32[n, 3], an output, and a weight in another file.
std::string onnx_seed() {
  const auto field = [](int number, const std::string& bytes) {
    return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
  };
  const std::string shape = field(1, field(2, "n")) + field(1, "\x08\x03");
  const std::string type = field(2, field(1, "\x08\x01" + field(2, shape)));
  const std::string weight =
      field(8, "w") + field(13, field(1, "location") + field(2, "w.data")) + "\x70\x01";
  const std::string graph =
      field(5, weight) + field(11, field(1, "x") + type) + field(12, field(1, "y") + type);
  return "\x08\x09" + field(7, graph) + field(8, "\x10\x12");
}

}  // namespace

std::vector<Target> model_targets() {
  return {{"model_members", model_members},
          {"model_zip", model_zip, zip_seed},
          {"npy", npy, npy_seed},
          {"onnx", onnx, onnx_seed}};
}

}  // namespace stoker::fuzz
