// Counts calls, refuses those that a test names, and keeps each thread's last error.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <utility>

#include "runtime.h"

namespace stoker::runtime_double {
namespace {

// PyTorch makes calls while the process exits, so nothing here is ever destroyed.
// NOLINTBEGIN(bugprone-throwing-static-initialization)
auto& the_lock = *new std::mutex;
auto& counts = *new std::map<std::string, int64_t>;
/// For each refused call, how many more of them succeed first.
auto& refusals = *new std::map<std::string, int>;
// NOLINTEND(bugprone-throwing-static-initialization)
thread_local Error last_error = kSuccess;

void log_call(const char* name) {
  const char* path = std::getenv("CUDA_RUNTIME_DOUBLE_LOG");
  if (std::FILE* log = path == nullptr ? nullptr : std::fopen(path, "ae")) {
    std::fprintf(log, "%d %s\n", getpid(), name);
    std::fclose(log);
  }
}

}  // namespace

Call::Call(const char* name) : lock(the_lock) {
  if (name != nullptr) {
    count(name);
    log_call(name);
  }
}

void count(const std::string& name, int64_t amount) {
  counts[name] += amount;
  if (gettid() == getpid()) {
    counts["main " + name] += amount;
  }
}

void count_most(const std::string& name, int64_t amount) {
  counts[name] = std::max(counts[name], amount);
}

bool is_refused(const char* name) {
  const auto found = refusals.find(name);
  return found != refusals.end() && std::exchange(found->second, found->second - 1) <= 0;
}

Error fail(Error error) {
  count("errors");
  return last_error = error;
}

EXPORTED Error cudaGetLastError() { return std::exchange(last_error, kSuccess); }

EXPORTED Error cudaPeekAtLastError() { return last_error; }

/// A line for each count: the number, a space and the name.
EXPORTED const char* double_counts() {
  const Call call(nullptr);
  thread_local std::string text;
  text.clear();
  for (const auto& [name, number] : counts) {
    text += std::to_string(number) + " " + name + "\n";
  }
  return text.c_str();
}

EXPORTED void double_reset_counts() {
  const Call call(nullptr);
  counts.clear();
}

/// Lets `after` more calls of that name succeed, and refuses the rest. If negative, it allows all.
EXPORTED void double_refuse(const char* name, int after) {
  const Call call(nullptr);
  if (after < 0) {
    refusals.erase(name);
  } else {
    refusals[name] = after;
  }
}

}  // namespace stoker::runtime_double
