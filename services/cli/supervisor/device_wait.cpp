#include "services/cli/supervisor/device_wait.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>

#include "common/text.h"
#include "services/cli/supervisor/process_table.h"

namespace stoker::cli {
namespace {

constexpr std::array kSpinningDrivers{"/libcuda.so", "/libamdhip64.so", "/libze_loader.so",
                                      "/libmpi.so", "/libucp.so"};
/// A wait in one of those drivers passes through these too. The vDSO is where it reads the clock.
constexpr std::array kSpinningHelpers{
    "/libnccl",   "/librccl",     "/libhsa-runtime", "/libze_",    "/libibverbs", "/libmlx5",
    "/libfabric", "/libopen-pal", "/libuct",         "/libcudart", "[vdso]"};

}  // namespace

DeviceWait::DeviceWait(const Member& member) : member_(member) {
  const std::string maps = read_proc(member.pid, "maps");
  for (const std::string_view line : split(maps, '\n')) {
    const auto is_named = [&](const char* name) { return line.find(name) != std::string::npos; };
    const bool is_driver = std::ranges::any_of(kSpinningDrivers, is_named);
    has_driver_ = has_driver_ || is_driver;
    if (is_driver || std::ranges::any_of(kSpinningHelpers, is_named)) {
      const std::string mapping(line);
      spinning_code_.emplace_back(number_after(mapping, "", 16), number_after(mapping, "-", 16));
    }
  }
}

bool DeviceWait::is_spinning(pid_t thread) const {
  constexpr int kSamples = 12;
  job::ProgressPage& page = member_.page();
  int spinning = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    page.sampled_address = 0;
    if (!signal_if_caught(member_.pid, thread, SIGRTMIN + job::kSampleSignalOffset)) {
      return false;
    }
    const Deadline deadline = Deadline::after(50ms);
    do {
      std::this_thread::sleep_for(1ms);
    } while (page.sampled_address == 0 && !deadline.expired());
    const std::uintptr_t address = page.sampled_address;
    if (address == 0) {
      return false;  // The thread blocks the signal, so it gets the benefit of the doubt.
    }
    const auto holds = [&](const auto& code) {
      return code.first <= address && address < code.second;
    };
    spinning += page.sampled_in_yield || std::ranges::any_of(spinning_code_, holds) ? 1 : 0;
  }
  return 2 * spinning >= kSamples;
}

}  // namespace stoker::cli
