#include "common/process/subprocess.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>

#include "common/fd.h"

namespace stoker {

std::string ExitStatus::describe() const {
  if (signal == 0) {
    return fmt::format("exit status {}", code);
  }
  const char* name = ::sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{} ({})", name, ::sigdescr_np(signal))
                         : fmt::format("signal {}", signal);
}

Result<Output> capture(Launcher& launcher, Command command, Deadline deadline, Bytes limit) {
  STOKER_ASSIGN(Pipe out, make_pipe());
  STOKER_ASSIGN(Pipe err, make_pipe());
  command.descriptors[STDOUT_FILENO] = out.write.get();
  command.descriptors[STDERR_FILENO] = err.write.get();
  STOKER_ASSIGN(const auto process, launcher.start(command));
  out.write.reset();
  err.write.reset();

  Output output;
  const std::array texts{&output.out, &output.err};
  std::array<pollfd, 2> streams{{{out.read.get(), POLLIN, 0}, {err.read.get(), POLLIN, 0}}};
  std::array<char, 16384> chunk{};
  while (streams[0].fd >= 0 || streams[1].fd >= 0) {
    if (TEMP_FAILURE_RETRY(::poll(streams.data(), streams.size(), deadline.poll_timeout())) <= 0) {
      return fail(Code::kTimeout, "{} did not finish in time", command.arguments[0]);
    }
    for (std::size_t i = 0; i < streams.size(); ++i) {
      if (streams[i].revents == 0) {
        continue;
      }
      const ssize_t count = TEMP_FAILURE_RETRY(::read(streams[i].fd, chunk.data(), chunk.size()));
      if (count > 0) {
        texts[i]->append(chunk.data(), static_cast<std::size_t>(count));
      } else {
        streams[i].fd = -1;
      }
    }
    if (output.out.size() + output.err.size() > limit.count) {
      return fail(Code::kOverloaded, "{} printed more than the output limit of {}",
                  command.arguments[0], limit);
    }
  }
  STOKER_ASSIGN(output.status, process->wait(deadline));
  return output;
}

Environment current_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      variables.emplace(std::string_view(*entry, equals), equals + 1);
    }
  }
  return variables;
}

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::optional<std::string>(value) : std::nullopt;
}

Result<Path> find_program(const std::string& name, std::string_view search_path) {
  if (name.find('/') != std::string::npos) {
    return Path(name);
  }
  for (std::size_t start = 0; start <= search_path.size();) {
    const std::size_t end = std::min(search_path.find(':', start), search_path.size());
    Path candidate = Path(search_path.substr(start, end - start)) / name;
    std::error_code ignored;
    if (::access(candidate.c_str(), X_OK) == 0 && is_regular_file(candidate, ignored)) {
      return candidate;
    }
    start = end + 1;
  }
  return fail(Code::kNotFound, "there is no program named {} on PATH", name);
}

Path program_directory() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
}

}  // namespace stoker
