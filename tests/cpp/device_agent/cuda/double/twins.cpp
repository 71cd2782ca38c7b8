// The tests' kernels as built for the host. The threads of a grid run one after another.
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <tuple>
#include <utility>

#include "tests/cpp/device_agent/cuda/double/driver.h"

namespace stoker::cuda {
namespace {

struct Index {
  unsigned x, y, z;
};

thread_local Index threadIdx, blockIdx, blockDim;
thread_local sigjmp_buf* running = nullptr;
struct sigaction earlier_action;

[[noreturn]] void stop_kernel(Outcome why) { siglongjmp(*running, static_cast<int>(why)); }

/// Text on its way from kernels to the host.
class Outbox {
 public:
  void add(std::string_view text) {
    const std::scoped_lock lock(mutex_);
    text_ += text;
  }
  void flush(FILE* file) {
    const std::scoped_lock lock(mutex_);
    std::fputs(std::exchange(text_, {}).c_str(), file);
  }

 private:
  std::mutex mutex_;
  std::string text_;
};

/// Never destroyed, since streams' threads outlive `main`.
Outbox& outbox(FILE* file) {
  static auto* const boxes = new std::array<Outbox, 2>;
  return boxes->at(file == stderr ? 1 : 0);
}

void assert_on_device(bool holds, const char* message) {
  if (!holds) {
    outbox(stderr).add(message);
    stop_kernel(Outcome::kAssert);
  }
}

void on_bad_access(int /*signal*/) {
  if (running != nullptr) {
    stop_kernel(Outcome::kIllegalAddress);
  }
  // Not a kernel's, so it is for the process's own handler when it strikes again.
  ::sigaction(SIGSEGV, &earlier_action, nullptr);
}

Index index_at(uint64_t flat, const std::array<unsigned, 3>& extents) {
  return {static_cast<unsigned>(flat % extents[0]),
          static_cast<unsigned>(flat / extents[0] % extents[1]),
          static_cast<unsigned>(flat / extents[0] / extents[1])};
}

uint64_t volume(const std::array<unsigned, 3>& extents) {
  return uint64_t{extents[0]} * extents[1] * extents[2];
}

void run_grid(const Twin& twin, const KernelNode& shape, const std::vector<uint64_t>& arguments) {
  blockDim = {shape.block[0], shape.block[1], shape.block[2]};
  for (uint64_t block = 0; block < volume(shape.grid); ++block) {
    for (uint64_t thread = 0; thread < volume(shape.block); ++thread) {
      blockIdx = index_at(block, shape.grid);
      threadIdx = index_at(thread, shape.block);
      twin.run(arguments);
    }
  }
}

/// Takes a parameter's words from the front of `words`.
template <class Parameter>
Parameter decode(const uint64_t*& words) {
  const uint64_t* const first = std::exchange(words, words + (sizeof(Parameter) + 7) / 8);
  if constexpr (std::is_pointer_v<Parameter>) {
    return static_cast<Parameter>(host_pointer(*first));
  } else {
    Parameter value;
    std::memcpy(&value, first, sizeof value);
    return value;
  }
}

template <class... Parameters>
Twin twin_of(void (*kernel)(Parameters...)) {
  return {{sizeof(Parameters)...}, [kernel](const std::vector<uint64_t>& words) {
            [[maybe_unused]] const uint64_t* next = words.data();
            std::apply(kernel, std::tuple<Parameters...>{decode<Parameters>(next)...});
          }};
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __global__
#define __shared__ thread_local
#define __launch_bounds__(threads)
#define __trap() stop_kernel(Outcome::kLaunchFailed)
// NOLINTEND(bugprone-reserved-identifier)
#include "tests/cpp/device_agent/conformance_kernels.h"
#undef assert
#define assert(condition) assert_on_device(condition, "Assertion `" #condition "` failed.\n")
#define printf(text) outbox(stdout).add(text)
#include "tests/python/support/device/kernels.cu"  // NOLINT(bugprone-suspicious-include)

void flush_prints() { outbox(stdout).flush(stdout); }
void flush_assertions() { outbox(stderr).flush(stderr); }

const Twin* find_twin(const std::string& name) {
  static const auto* const twins =
      new std::map<std::string, Twin>{{"add", twin_of(add)},
                                      {"echo", twin_of(echo)},
                                      {"fill", twin_of(fill)},
                                      {"gated_fill", twin_of(gated_fill)},
                                      {"bounded", twin_of(bounded)},
                                      {"give_up", twin_of(give_up)},
                                      {"locate", twin_of(locate)},
                                      {"scale", twin_of(scale)},
                                      {"greet", twin_of(greet)},
                                      {"insist", twin_of(insist)},
                                      {"spin", twin_of(spin)},
                                      {"_Z5storeIiEvPT_S0_", twin_of(store<int>)},
                                      {"volume_of", twin_of(volume_of)}};
  return twins->contains(name) ? &twins->at(name) : nullptr;
}

Outcome run_twin(const Twin& twin, const KernelNode& shape,
                 const std::vector<uint64_t>& arguments) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action{};
    action.sa_handler = on_bad_access;
    ::sigaction(SIGSEGV, &action, &earlier_action);
  });
  sigjmp_buf escape;
  const int stopped = sigsetjmp(escape, 1);
  if (stopped == 0) {
    running = &escape;
    run_grid(twin, shape, arguments);
  }
  running = nullptr;
  return static_cast<Outcome>(stopped);
}

}  // namespace stoker::cuda
