// A C++ trainer that checkpoints every step, and carries on from wherever it last got to.
// Usage: checkpoint-example DIRECTORY STEPS

#include <array>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "stoker/checkpointer.h"

namespace {

using stoker::checkpoint::Checkpointer;
using stoker::checkpoint::NamedTensor;

stoker::Status train(const char* directory, int64_t steps) {
  constexpr std::array<int64_t, 2> kShape{2, 3};
  std::vector<float> weights{0, 1, 2, 3, 4, 5};
  const std::array state{NamedTensor{"model.weight",
                                     {.data = weights.data(),
                                      .ndim = kShape.size(),
                                      .dtype = stoker::dlpack::data_type_of<float>(),
                                      .shape = kShape.data()}}};

  auto checkpoints = Checkpointer::open(stoker::Stack(), directory, {.keep = 3});
  if (!checkpoints) {
    return checkpoints.error();
  }
  const auto restored = checkpoints->restore(state);
  if (!restored) {
    return restored.error();
  }
  const auto& last = *restored;
  for (int64_t step = last ? last->step + 1 : 0; step < steps; ++step) {
    for (float& weight : weights) {
      weight += 10;
    }
    if (const auto saved = checkpoints->save(step, state); !saved) {
      return saved.error();
    }
  }
  return checkpoints->close();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: checkpoint-example DIRECTORY STEPS\n";
    return 2;
  }
  const stoker::Status trained = train(argv[1], std::strtoll(argv[2], nullptr, 10));
  if (!trained) {
    std::cerr << trained.error().message << '\n';
  }
  return trained ? 0 : 1;
}
