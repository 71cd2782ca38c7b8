// Restores one float named "model.weight" with the C++ client, and prints what came of it as JSON.
// Usage: restore-once DIRECTORY [STEP]

#include <array>
#include <iostream>

#include "common/json.h"
#include "stoker/checkpointer.h"

int main(int argc, char** argv) {
  using namespace stoker::checkpoint;
  constexpr std::array<int64_t, 2> kShape{1, 1};
  float weight = 0;
  const std::array state{NamedTensor{"model.weight",
                                     {.data = &weight,
                                      .ndim = kShape.size(),
                                      .dtype = stoker::dlpack::data_type_of<float>(),
                                      .shape = kShape.data()}}};
  std::vector<std::string> warnings;
  auto checkpoints =
      Checkpointer::open(stoker::Stack(), argv[1],
                         {.warn = [&](const std::string& text) { warnings.push_back(text); }});
  const auto wanted = argc > 2 ? std::optional<int64_t>(std::stoll(argv[2])) : std::nullopt;
  const auto restored = checkpoints ? checkpoints->restore(state, wanted) : checkpoints.error();

  nlohmann::json outcome = {{"warnings", warnings}};
  if (!restored) {
    outcome["error"] = stoker::name_of(restored.error().code);
    outcome["message"] = restored.error().message;
  } else if (const auto& last = *restored) {
    outcome["step"] = last->step;
    outcome["weight"] = weight;
  }
  std::cout << outcome << '\n';
}
