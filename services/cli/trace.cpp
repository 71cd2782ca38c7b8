#include "services/cli/trace.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <condition_variable>
#include <list>
#include <thread>

#include "services/cli/foreground.h"
#include "services/cli/timeline.h"
#include "services/stack/connect.h"

namespace stoker::cli {
namespace {

constexpr Duration kCollectPeriod = 200ms;
constexpr Duration kCollectTimeout = 5s;

Status collect(rpc::Channel& daemon, Timeline& timeline) {
  rpc::Request<schema::DaemonTrace> request;
  STOKER_ASSIGN(const auto recorded,
                daemon.call<schema::DaemonTrace>(request, Deadline::after(kCollectTimeout)));
  timeline.add(recorded.get());
  return {};
}

/// Has every daemon start recording. Those that are not running are started first, since the job
/// would start them.
Status begin(std::list<rpc::Channel>& daemons, Timeline& timeline) {
  for (const Daemon daemon : kDaemons) {
    STOKER_ASSIGN(rpc::ChannelOptions options, channel_options({}, daemon));
    if (const auto start = std::exchange(options.start_daemon, nullptr)) {
      options.retire_outdated = nullptr;
      STOKER_TRY(start(Deadline::never()));
    }
    if (const Status begun = collect(daemons.emplace_back(std::move(options)), timeline); !begun) {
      if (begun.error().code != Code::kUnavailable) {
        return begun;
      }
      say(fmt::format("stoker: {}\n", begun.error().message));
    }
  }
  return {};
}

Result<ExitStatus> watch(Foreground& foreground, const TraceOptions& options) {
  if (options.command.empty()) {
    say(fmt::format("stoker: recording{}; Ctrl-C stops\n",
                    options.seconds ? fmt::format(" for {} s", *options.seconds) : ""));
    wait_readable(foreground.signals().get(), options.seconds
                                                  ? Deadline::after(from_seconds(*options.seconds))
                                                  : Deadline::never());
    return ExitStatus();
  }
  Command command{
      .arguments = options.command, .die_with_parent = true, .keep_ignored_signals = true};
  STOKER_ASSIGN(command.descriptors, inherited_descriptors());
  return foreground.run(command);
}

Result<int> record(const TraceOptions& options, const Fd& output) {
  Foreground foreground;
  Timeline timeline;
  std::list<rpc::Channel> daemons;
  STOKER_TRY(begin(daemons, timeline));
  std::jthread collector([&](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    for (bool is_last = false; !is_last;) {
      is_last = std::condition_variable_any().wait_for(lock, stop, kCollectPeriod,
                                                       [&] { return stop.stop_requested(); });
      for (rpc::Channel& daemon : daemons) {
        (void)collect(daemon, timeline);  // A daemon that has stopped may come back.
      }
    }
  });
  STOKER_ASSIGN(const ExitStatus status, watch(foreground, options));
  collector = {};

  // EINVAL means that the output is a pipe or a device, which needs no emptying.
  if (::ftruncate(output.get(), 0) != 0 && errno != EINVAL) {
    return fail_errno("cannot write {}", options.output);
  }
  if (const Status written = write_all(output.get(), bytes_of(timeline.to_json())); !written) {
    return within(options.output, written.error());
  }
  say(fmt::format(
      "stoker: wrote {} spans to {}{}; open it at https://ui.perfetto.dev\n", timeline.size(),
      options.output,
      timeline.dropped() == 0 ? "" : fmt::format(", and had no room for {}", timeline.dropped())));
  foreground.die_if_interrupted(status);
  return status.shell_code();
}

}  // namespace

Result<int> trace(const TraceOptions& options) {
  struct stat before{};
  const bool is_new = ::lstat(options.output.c_str(), &before) != 0;
  // The file is opened now, so that a bad path fails before an hour of recording. It is emptied
  // only once there is a trace to put in it.
  const Fd output(::open(options.output.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!output) {
    return fail_errno("cannot write {}", options.output);
  }
  Result<int> status = record(options, output);
  if (!status && is_new) {
    ::unlink(options.output.c_str());
  }
  return status;
}

}  // namespace stoker::cli
