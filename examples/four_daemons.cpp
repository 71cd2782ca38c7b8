// Fits a line by gradient descent, with each of the four daemons doing its part.
//
//   four_daemons runs/line 200
//   four_daemons runs/line 400    # compiles nothing, and goes on from step 200

#include <stoker/cache.h>
#include <stoker/checkpointer.h>
#include <stoker/compiler.h>
#include <stoker/device.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr std::int64_t kPoints = 4096;
constexpr std::int64_t kSaveEvery = 50;
constexpr auto kFloat = stoker::dlpack::data_type_of<float>();

constexpr const char* kDescend = R"(
extern "C" void descend(float* line, const float* points, long count, float rate) {
  float slope = 0, offset = 0;
  for (long i = 0; i < count; ++i) {
    const float x = points[2 * i], error = line[0] * x + line[1] - points[2 * i + 1];
    slope += error * x;
    offset += error;
  }
  line[0] -= rate * slope / count;
  line[1] -= rate * offset / count;
})";

template <class T>
T or_exit(stoker::Result<T>&& result) {
  if (!result) {
    std::cerr << name_of(result.error().code) << ": " << result.error().message << '\n';
    std::exit(1);
  }
  if constexpr (!std::is_void_v<T>) {
    return *std::move(result);
  }
}

/// Makes points near the line y = 3x - 1. They stand for any input that is costly to prepare.
std::string make_points() {
  std::mt19937 random(kPoints);  // NOLINT(bugprone-random-generator-seed): runs must agree.
  std::normal_distribution<float> normal;
  std::vector<float> points;
  for (std::int64_t i = 0; i < kPoints; ++i) {
    const float x = normal(random);
    points.insert(points.end(), {x, 3 * x - 1 + 0.01F * normal(random)});
  }
  return {reinterpret_cast<const char*>(points.data()), points.size() * sizeof(float)};
}

/// Gets the points through the cache. If several processes start together, one makes the points and
/// the rest wait for it.
std::string cached_points(const stoker::Stack& stack) {
  auto cache = or_exit(stoker::cache::Client::open(stack));
  const auto key = stoker::cache::Key::from_fields("points", {{"count", std::to_string(kPoints)}});
  auto claim = cache.get_or_lease(key);
  std::cout << "points: " << (claim.lookup.hit() ? "from the cache" : "made") << '\n';
  if (claim.lookup.hit()) {
    return std::move(claim.lookup.value);
  }
  std::string points = make_points();
  (void)cache.put({.key = key, .value = points});  // A cache in trouble is no reason to stop.
  return points;
}

}  // namespace

int main(int argc, char** argv) {
  const std::int64_t steps = argc == 3 ? std::strtoll(argv[2], nullptr, 10) : 0;
  if (steps <= 0) {
    std::cerr << "usage: four_daemons CHECKPOINT_FOLDER STEPS\n";
    return 2;
  }
  const stoker::Stack stack;

  // The build is started first, so that the pool works on it while the cache is asked.
  auto building = stoker::Compiler(stack).build_async({.path = "descend.cpp", .source = kDescend});
  std::string data = cached_points(stack);
  const stoker::Artifact built = or_exit(building.get());
  std::cout << "kernel: "
            << (built.origin == stoker::BuildOrigin::kCache ? "from the cache" : "built") << '\n';

  // The agent holds the tensors and runs the kernel. The build above is only there to show the
  // pool: `device.kernel` would build and load a kernel in one call.
  const auto device = or_exit(stoker::Device::open("cpu", {.stack = stack}));
  const auto descend =
      or_exit(device.load(built.bytes, "descend", "float*, const float*, long, float"));
  const std::array<std::int64_t, 2> shape{kPoints, 2};
  const auto points = or_exit(
      device.tensor({.data = data.data(), .ndim = 2, .dtype = kFloat, .shape = shape.data()}));
  const auto line = or_exit(device.empty(kFloat, {2}));
  or_exit(line.zero());

  // The stager saves and restores the agent's memory in place.
  auto checkpoints = or_exit(stoker::checkpoint::Checkpointer::open(stack, argv[1], {.keep = 2}));
  const std::array<stoker::checkpoint::NamedTensor, 1> state{{{"line", line.describe()}}};
  const auto restored = or_exit(checkpoints.restore(state));
  const std::int64_t first = restored ? restored->step + 1 : 1;
  std::cout << "first step: " << first << '\n';

  for (std::int64_t step = first; step <= steps; ++step) {
    or_exit(descend(line, points, kPoints, 0.02));
    if (step % kSaveEvery == 0 || step == steps) {
      or_exit(device.synchronize());
      or_exit(checkpoints.save(step, state));
    }
  }
  or_exit(checkpoints.close());

  std::array<float, 2> fitted{};
  or_exit(line.copy_to(std::as_writable_bytes(std::span(fitted))));
  std::cout.precision(9);
  std::cout << "slope " << fitted[0] << ", offset " << fitted[1] << '\n';
}
