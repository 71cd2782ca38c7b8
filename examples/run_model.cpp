// Runs an exported model with no Python and no libtorch in this process. It reads one raw tensor
// after another from standard input, and writes the model's outputs for each to standard output.
// Usage: run_model PACKAGE DTYPE SIZE...    such as: run_model resnet-cpu.pt2 float32 1 3 224 224

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "stoker/device.h"

namespace {

stoker::Status serve(const char* package, const char* type, const std::vector<int64_t>& shape) {
  const auto dtype = stoker::parse_data_type(type);
  if (!dtype) {
    return dtype.error();
  }
  const auto device = stoker::Device::open("cpu");
  if (!device) {
    return device.error();
  }
  const auto model = device->load_model(package);
  if (!model) {
    return model.error();
  }
  // On a CPU the agent's tensors are mapped into this process, so the input is read straight into
  // the memory that the model uses.
  const auto tensor = device->empty(*dtype, shape);
  if (!tensor) {
    return tensor.error();
  }
  const stoker::dlpack::Tensor input = tensor->describe();
  while (std::fread(input.data, tensor->size_bytes(), 1, stdin) == 1) {
    const auto outputs = model->run({&input, 1});
    if (!outputs) {
      return outputs.error();
    }
    for (const stoker::Tensor& output : *outputs) {
      std::cout.write(static_cast<const char*>(output.describe().data),
                      static_cast<std::streamsize>(output.size_bytes()));
    }
    std::cout.flush();
  }
  return {};
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: run_model PACKAGE DTYPE SIZE...\n";
    return 2;
  }
  std::vector<int64_t> shape;
  for (int i = 3; i < argc; ++i) {
    shape.push_back(std::strtoll(argv[i], nullptr, 10));
  }
  const stoker::Status served = serve(argv[1], argv[2], shape);
  if (!served) {
    std::cerr << served.error().message << '\n';
  }
  return served ? 0 : 1;
}
