#include "services/client/compile/run_log.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cctype>

#include "common/random.h"

namespace stoker::compile {
namespace {

std::string label_of(const std::string& run_id) { return "stoker-run-log-" + run_id; }

bool names_a_process(std::string_view path) {
  constexpr std::string_view kProcesses = "/proc/";
  return path.starts_with(kProcesses) && path.size() > kProcesses.size() &&
         std::isdigit(static_cast<unsigned char>(path[kProcesses.size()])) != 0;
}

}  // namespace

Fd create_run_log(Environment& environment) {
  const std::string run_id = random_hex(16);
  Fd log(::memfd_create(label_of(run_id).c_str(), MFD_CLOEXEC));
  environment["STOKER_RUN_ID"] = run_id;
  environment["STOKER_RUN_LOG"] = fmt::format("/proc/{}/fd/{}", ::getpid(), log.get());
  return log;
}

Fd open_run_log(const std::string& path, const std::string& run_id) {
  constexpr int kAppend = O_WRONLY | O_APPEND | O_CLOEXEC;
  if (!names_a_process(path)) {
    return Fd(::open(path.c_str(), kAppend | O_CREAT, 0600));
  }
  // O_PATH keeps hold of the file while it is checked, without really opening it. Opening an
  // unrelated pipe could block.
  const Fd held(::open(path.c_str(), O_PATH | O_CLOEXEC));
  const Path link = fmt::format("/proc/self/fd/{}", held.get());
  std::error_code absent;
  if (std::filesystem::read_symlink(link, absent).native() !=
      fmt::format("/memfd:{} (deleted)", label_of(run_id))) {
    return {};
  }
  return Fd(::open(link.c_str(), kAppend));
}

}  // namespace stoker::compile
