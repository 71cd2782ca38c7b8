#include "services/cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <condition_variable>

#include "common/clock.h"
#include "common/text.h"
#include "services/cli/foreground.h"

namespace stoker::cli {
namespace {

constexpr Duration kTerminalPeriod = 500ms;
constexpr Duration kLogPeriod = 10s;
constexpr std::string_view kEraseLine = "\r\x1b[K";

/// Cuts a line to the terminal's width, because one that wrapped could not be erased.
std::string fit_terminal(std::string line) {
  winsize size{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 &&
      line.size() >= size.ws_col) {
    std::size_t end = size.ws_col - 1U;
    while (end > 0 && (static_cast<unsigned char>(line[end]) & 0xC0U) == 0x80U) {
      --end;  // Do not cut inside a UTF-8 sequence.
    }
    line.resize(end);
  }
  return line;
}

}  // namespace

ProgressLine::ProgressLine(std::string doing, Detail detail)
    : doing_(std::move(doing)),
      detail_(std::move(detail)),
      thread_([this](const std::stop_token& stop) { show_until(stop); }) {}

void ProgressLine::set(std::string doing) {
  const std::scoped_lock lock(mutex_);
  doing_ = std::move(doing);
}

std::string ProgressLine::text() {
  const std::string detail = detail_ ? detail_() : "";
  const std::scoped_lock lock(mutex_);
  return printable(detail.empty() ? doing_ : fmt::format("{}; {}", doing_, detail));
}

void ProgressLine::show_until(const std::stop_token& stop) {
  const bool redraws = ::isatty(STDERR_FILENO) == 1 && environment_variable("TERM") != "dumb";
  const Instant start = SystemClock().now();
  std::mutex unshared;
  std::unique_lock lock(unshared);
  bool shown = false;
  while (!std::condition_variable_any().wait_for(lock, stop, redraws ? kTerminalPeriod : kLogPeriod,
                                                 [&] { return stop.stop_requested(); })) {
    const std::string line =
        fmt::format("[{:.0f} s] {}", to_seconds(SystemClock().now() - start), text());
    say(redraws ? fmt::format("{}{}", kEraseLine, fit_terminal(line))
                : fmt::format("stoker: {}\n", line));
    shown = true;
  }
  if (shown && redraws) {
    say(std::string(kEraseLine));
  }
}

}  // namespace stoker::cli
