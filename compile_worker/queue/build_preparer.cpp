#include "compile_worker/queue/build_preparer.h"

#include "common/catching.h"
#include "services/rpc/message.h"

namespace stoker::compile {
namespace {

/// Work that runs for longer counts as stuck. The slowest, copying a toolchain, takes about a
/// second.
constexpr Duration kLongestWork = 10s;

}  // namespace

void BuildPreparer::submit(std::function<void()> work, std::function<void(const Error&)> give_up) {
  if (const Status healthy = health(); !healthy && give_up) {
    give_up(healthy.error());
    return;
  }
  const std::scoped_lock lock(mutex_);
  give_ups_.push_back(std::move(give_up));
  thread_.submit([this, work = std::move(work)] {
    std::unique_lock held(mutex_);
    working_since_ = clock_.now();
    held.unlock();
    const Status worked = catching(work);
    held.lock();
    working_since_.reset();
    const auto fail_request = std::move(give_ups_.front());
    give_ups_.pop_front();
    held.unlock();
    if (!worked) {
      fail_request ? fail_request(worked.error()) : report_abandoned_task(worked.error());
    }
  });
}

Status BuildPreparer::health() const {
  const std::scoped_lock lock(mutex_);
  if (working_since_ && clock_.now() - *working_since_ > kLongestWork) {
    return fail(Code::kOverloaded, "the pool has been preparing one build for {}; check its disk",
                to_string(clock_.now() - *working_since_));
  }
  return {};
}

void BuildPreparer::fail_waiting_if_stuck() {
  if (const Status healthy = health(); !healthy) {
    const std::scoped_lock lock(mutex_);
    for (auto& give_up : give_ups_) {
      if (give_up) {
        std::exchange(give_up, {})(healthy.error());
      }
    }
  }
}

Result<std::shared_ptr<const ReadyBuild>> BuildPreparer::prepare(const BuildSpec& spec,
                                                                 std::vector<Digest>& missing) {
  auto ready = std::make_shared<ReadyBuild>();
  STOKER_ASSIGN(ready->toolchain, toolchains_.find(spec.toolchain));
  STOKER_ASSIGN(ready->headers, inputs_.tree(spec.headers, missing));
  STOKER_ASSIGN(ready->libraries, inputs_.tree(spec.libraries, missing));
  if (!missing.empty()) {
    return nullptr;
  }
  ready->spec = spec;
  // The pool computes the key from what it was given, so a client cannot store under a key of its
  // choice.
  ready->cache_key = cache_key_of(spec, ready->headers->manifest, ready->libraries->manifest);
  return ready;
}

Status BuildPreparer::add_inputs(capnp::List<capnp::Data>::Reader files) {
  for (const auto contents : files) {
    STOKER_TRY(inputs_.add(rpc::view(contents)));
  }
  return {};
}

}  // namespace stoker::compile
