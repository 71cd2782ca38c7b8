// A real limit cannot choose which allocation fails, so these tasks throw what the allocator would.
#include <atomic>

#include "common/catching.h"
#include "common/event_loop.h"
#include "common/parallel.h"
#include "common/thread_pool.h"
#include "tests/cpp/support/expect.h"

namespace stoker::testing {
namespace {

void be_refused_memory() { throw std::bad_alloc(); }

TEST(RefusedMemory, CostsAnEventLoopOnlyTheTaskThatAsked) {
  const auto loop = must(EventLoop::create());
  bool next_ran = false;
  int periods = 0;
  loop->post(be_refused_memory);
  loop->post([&] { next_ran = true; });
  loop->after(0s, be_refused_memory);
  loop->every(1ms, [&] { ++periods < 3 ? be_refused_memory() : loop->stop(); });
  loop->run();
  EXPECT_TRUE(next_ran);
  EXPECT_GE(periods, 3);
}

TEST(RefusedMemory, CostsAThreadPoolOnlyTheTaskThatAsked) {
  bool next_ran = false;
  {
    ThreadPool pool(1);
    pool.submit(be_refused_memory);
    pool.submit([&] { next_ran = true; });
  }
  EXPECT_TRUE(next_ran);
}

TEST(RefusedMemory, IsAnErrorForWhoeverWaitsForTheAbandonedTask) {
  ThreadPool pool(1);
  auto promise = std::make_shared<std::promise<Status>>();
  auto future = promise->get_future();
  pool.submit([unkept = std::move(promise)] { be_refused_memory(); });
  EXPECT_TRUE(fails(catching([&] { return future.get(); }), Code::kInternal, "promise"));
}

TEST(RefusedMemory, OnAHelperThreadIsTheErrorOfTheParallelRun) {
  std::atomic<bool> helper_ran = false;
  const Status outcome = run_parallel(2, 2, [&](size_t, unsigned thread) {
    if (thread != 0) {
      helper_ran = true;
      be_refused_memory();
    }
    EXPECT_TRUE(eventually([&] { return helper_ran.load(); }));
    return Status();
  });
  EXPECT_TRUE(fails(outcome, Code::kOutOfMemory));
}

}  // namespace
}  // namespace stoker::testing
