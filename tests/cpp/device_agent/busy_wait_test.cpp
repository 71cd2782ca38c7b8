#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "services/contracts/device/launch_queue.h"

namespace stoker::agent {
namespace {

TEST(BusyWaitTest, GivesUpOnACoreThatAnotherThreadKeepsBusy) {
  // The waiter is a new thread, so that neither its affinity nor its history outlasts the test.
  std::thread([] {
    cpu_set_t here{};
    CPU_SET(::sched_getcpu(), &here);
    ASSERT_EQ(::sched_setaffinity(0, sizeof here, &here), 0);
    const std::jthread busy([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
      }
    });
    // A wait that went on yielding would last for its whole limit.
    constexpr std::chrono::seconds kLimit{60};
    const auto start = std::chrono::steady_clock::now();
    EXPECT_FALSE(spin_until([] { return false; }, kLimit));
    EXPECT_LT(std::chrono::steady_clock::now() - start, kLimit);
  }).join();
}

}  // namespace
}  // namespace stoker::agent
