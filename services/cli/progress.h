#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace stoker::cli {

/// Says on standard error what a command is doing, from when it has taken long enough to wonder
/// about until this is destroyed. A terminal gets one line, redrawn and at last erased, so print
/// nothing else meanwhile. A log gets a line every ten seconds. Thread-safe.
class ProgressLine {
 public:
  /// Returns what to add after the text, which may be empty. It is called on another thread, for
  /// each line shown.
  using Detail = std::function<std::string()>;

  explicit ProgressLine(std::string doing, Detail detail = nullptr);

  void set(std::string doing);

 private:
  std::string text();
  void show_until(const std::stop_token& stop);

  std::mutex mutex_;
  std::string doing_;
  Detail detail_;
  std::jthread thread_;
};

}  // namespace stoker::cli
