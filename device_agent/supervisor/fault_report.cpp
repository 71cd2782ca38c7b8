#include "device_agent/supervisor/fault_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <span>

#include "common/text.h"

namespace stoker::agent {
namespace {

/// A faulting address is attributed to an argument only if it lies within this many bytes of it.
constexpr uint64_t kNearby = mebibytes(4).count;

/// Returns the rings whose running command may have caused the fault. That is all the busy ones if
/// the report names no stream, as when one of a kernel's OpenMP threads crashed.
std::vector<const CommandRing*> suspect_rings(const FaultEvidence& evidence) {
  const uint32_t named = evidence.overdue         ? evidence.overdue->stream
                         : evidence.ending.report ? evidence.ending.report->stream
                                                  : kMaxStreams;
  std::vector<const CommandRing*> rings;
  for (uint32_t stream = 0; stream < kMaxStreams; ++stream) {
    const CommandRing& ring = evidence.queue.rings[stream];
    if ((named >= kMaxStreams || named == stream) && running_command(ring) != nullptr) {
      rings.push_back(&ring);
    }
  }
  return rings;
}

/// Copies the command that started last, since the client can still overwrite it in the queue.
QueuedCommand latest_command(const CommandRing& ring) {
  QueuedCommand command = ring.commands[(ring.started - 1) % kRingCapacity];
  command.argument_count = std::min(command.argument_count, kMaxParameters);
  return command;
}

std::string name_argument(const FaultEvidence& evidence, const QueuedCommand& command,
                          uint32_t index) {
  const Allocator::Buffer* buffer = index < command.argument_count
                                        ? evidence.allocator.find(command.arguments[index].buffer)
                                        : nullptr;
  // The further words of a struct are not arguments of their own to the user.
  const auto kernel = evidence.kernels.all().find(command.kernel);
  if (kernel != evidence.kernels.all().end() && index < kMaxParameters) {
    index -= std::ranges::count(std::span(kernel->second.message.parameters).first(index + 1),
                                uint32_t{STOKER_PARAMETER_STRUCT_REST}, &StokerParameter::kind);
  }
  return fmt::format("argument {}{}", index, buffer != nullptr ? ", " + buffer->describe() : "");
}

/// Describes a faulting address by the argument nearest to it, or as a number if none is near.
std::string locate(const FaultEvidence& evidence, uint64_t address) {
  std::string place = fmt::format(" at address {:#x}", address);
  uint64_t nearest = kNearby;
  for (const CommandRing* ring : suspect_rings(evidence)) {
    const QueuedCommand command = latest_command(*ring);
    for (uint32_t i = 0; i < command.argument_count && command.operation != Operation::kModel;
         ++i) {
      const uint64_t start = ring->passed[i];
      const uint64_t end = start + command.arguments[i].extent;
      const bool inside = address >= start && address < end;
      const uint64_t distance = inside ? 0 : address < start ? start - address : address - end;
      if (command.arguments[i].segment == 0 || distance >= nearest) {
        continue;
      }
      nearest = distance;
      const std::string argument = name_argument(evidence, command, i);
      place = inside ? fmt::format(" at byte {} of {}", address - start, argument)
                     : fmt::format(" {} bytes {} {}", distance,
                                   address < start ? "before the start of" : "past the end of",
                                   argument);
    }
  }
  return place;
}

Error explain_report(const FaultEvidence& evidence, const CrashReport& report) {
  if (report.kind == CrashReport::Kind::kSignal) {
    return fail(Code::kKernelFault, "crashed with {}{}",
                ExitStatus{0, static_cast<int>(report.number % NSIG)}.describe(),
                report.has_address != 0 ? locate(evidence, report.address) : "");
  }
  if (report.kind == CrashReport::Kind::kError) {
    const auto code = static_cast<Code>(report.number);
    // An executor cannot declare the device lost, since only the supervisor's own probe can tell.
    // That code, like any unexpected one, is reported as a kernel's fault.
    const bool passed_on =
        code == Code::kInvalidArgument || code == Code::kOutOfMemory || code == Code::kUnavailable;
    return fail(passed_on ? code : Code::kKernelFault, "failed: {}",
                printable(report.message.data()));
  }
  const CommandRing& ring = evidence.queue.rings[report.stream % kMaxStreams];
  return fail(
      Code::kKernelFault, "wrote {} {}",
      report.kind == CrashReport::Kind::kOverrun ? "past the end of" : "before the start of",
      name_argument(evidence, latest_command(ring), report.number));
}

Error explain_cause(const FaultEvidence& evidence) {
  if (evidence.overdue && evidence.overdue->limit) {
    return fail(Code::kTimeout,
                "was stopped at its timeout of {}; give the launch a longer one, or raise "
                "agent.launch_timeout",
                to_string(*evidence.overdue->limit));
  }
  if (evidence.overdue) {
    return fail(Code::kTimeout, "took up no work for {}, and was replaced",
                to_string(Watchdog::kStallLimit));
  }
  if (evidence.ending.report) {
    return explain_report(evidence, *evidence.ending.report);
  }
  const ExitStatus& status = evidence.ending.status;
  const char* hint = status.signal == SIGKILL   ? "; the system may have run out of memory"
                     : status.signal == SIGSEGV ? "; it may have overflowed its stack"
                                                : "";
  return fail(Code::kKernelFault, "ended with {}{}", status.describe(), hint);
}

}  // namespace

std::string name_running_work(const FaultEvidence& evidence) {
  std::vector<std::string> names;
  const char* kind = "kernel";
  for (const CommandRing* ring : suspect_rings(evidence)) {
    // A GPU runs launches from a queue and reports a fault late, so any launch that has started and
    // not completed may be the cause. A timeout belongs to the oldest launch, or to its graph.
    const uint64_t first = ring->completed;
    const uint64_t timed_together =
        std::clamp<uint64_t>(ring->commands[first % kRingCapacity].target, 1, kRingCapacity);
    const uint64_t count = std::min<uint64_t>(ring->started - first,
                                              evidence.overdue ? timed_together : kRingCapacity);
    for (uint64_t i = 0; i < count && names.size() < 4; ++i) {
      const auto kernel =
          evidence.kernels.all().find(ring->commands[(first + i) % kRingCapacity].kernel);
      if (kernel != evidence.kernels.all().end() &&
          std::ranges::count(names, kernel->second.name) == 0) {
        kind = names.empty() && kernel->second.model ? "model" : kind;
        names.push_back(kernel->second.name);
      }
    }
  }
  return names.empty() ? "the executor" : fmt::format("{} {}", kind, fmt::join(names, " or "));
}

Error explain_fault(const FaultEvidence& evidence) {
  const Error cause = explain_cause(evidence);
  const std::string_view output = trim(evidence.ending.output);
  return fail(cause.code, "{} {}{}{}", name_running_work(evidence), cause.message,
              output.empty() ? "" : ". Last printed: ", printable(output));
}

}  // namespace stoker::agent
