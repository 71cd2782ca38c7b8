#include "common/event_loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>

#include "common/catching.h"

namespace stoker {

Result<std::unique_ptr<EventLoop>> EventLoop::create() {
  std::unique_ptr<EventLoop> loop(new EventLoop);
  loop->epoll_ = Fd(::epoll_create1(EPOLL_CLOEXEC));
  loop->wake_ = Fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!loop->epoll_ || !loop->wake_) {
    return fail_errno("cannot create an event loop");
  }
  STOKER_TRY(loop->watch(loop->wake_.get(), [self = loop.get()] { self->run_posted(); }));
  return loop;
}

Status EventLoop::watch(int descriptor, Task task) {
  const std::uint64_t serial = next_serial_++;
  epoll_event event{.events = EPOLLIN, .data = {.u64 = serial}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
    return fail_errno("cannot watch descriptor {}", descriptor);
  }
  serials_[descriptor] = serial;
  watchers_[serial] = std::make_shared<Task>(std::move(task));
  return {};
}

void EventLoop::unwatch(int descriptor) {
  if (const auto serial = serials_.extract(descriptor)) {
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
    // The task is taken out of the map before it is destroyed, because the destructors of what it
    // holds may call `unwatch` again.
    const auto watcher = watchers_.extract(serial.mapped());
  }
}

EventLoop::Timer EventLoop::after(Duration wait, Task task) {
  return timers_.emplace(Timer{Deadline::after(wait), next_serial_++}, std::move(task))
      .first->first;
}

void EventLoop::every(Duration period, Task task) {
  after(period, [this, period, task = std::move(task)]() mutable {
    run_or_report(task);
    every(period, std::move(task));
  });
}

void EventLoop::post(Task task) {
  const std::scoped_lock lock(mutex_);
  if (posted_.empty()) {
    ::eventfd_write(wake_.get(), 1);
  }
  posted_.push_back(std::move(task));
}

void EventLoop::stop() {
  post([this] { stopped_ = true; });
}

void EventLoop::run() {
  std::array<epoll_event, 64> events{};
  for (stopped_ = false; !stopped_;) {
    const int timeout = timers_.empty() ? -1 : timers_.begin()->first.first.poll_timeout();
    const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), timeout);
    for (int i = 0; i < count; ++i) {
      const std::uint64_t serial = events[i].data.u64;
      if (const auto found = watchers_.find(serial); found != watchers_.end()) {
        const std::shared_ptr<Task> task = found->second;
        run_or_report(*task);
      }
    }
    run_timers();
  }
}

void EventLoop::run_posted() {
  std::vector<Task> tasks;
  {
    const std::scoped_lock lock(mutex_);
    eventfd_t ignored = 0;
    ::eventfd_read(wake_.get(), &ignored);
    tasks.swap(posted_);
  }
  for (Task& task : tasks) {
    run_or_report(std::exchange(task, nullptr));
  }
}

void EventLoop::run_timers() {
  const Deadline now = Deadline::after(0s);
  while (!timers_.empty() && timers_.begin()->first.first <= now) {
    run_or_report(timers_.extract(timers_.begin()).mapped());
  }
}

}  // namespace stoker
