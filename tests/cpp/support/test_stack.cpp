#include "tests/cpp/support/test_stack.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include "common/process/process_watch.h"
#include "common/random.h"
#include "services/schema/daemon.capnp.h"
#include "services/stack/connect.h"
#include "services/stack/private_daemon.h"
#include "tests/cpp/support/expect.h"

namespace stoker::testing {
namespace {

rpc::Reply<schema::DaemonStatus> status_of(const Stack& stack, Daemon daemon) {
  rpc::Channel channel(must(channel_options(stack, daemon)));
  rpc::Request<schema::DaemonStatus> request;
  return must(channel.call<schema::DaemonStatus>(request, Deadline::after(60s)));
}

std::string scrape(const std::string& url) {
  const Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(std::stoi(url.substr(url.rfind(':') + 1))),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw std::runtime_error("cannot reach " + url);
  }
  must(write_all(socket.get(), bytes_of("GET /metrics HTTP/1.0\r\n\r\n")));
  return read_to_end(socket);
}

}  // namespace

std::string read_to_end(const Fd& from) {
  std::string text;
  std::array<char, 16384> chunk{};
  for (const Deadline deadline = Deadline::after(60s); wait_readable(from.get(), deadline);) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(from.get(), chunk.data(), chunk.size()));
    if (count == 0) {
      return text;
    }
    if (count < 0) {
      break;
    }
    text.append(chunk.data(), static_cast<std::size_t>(count));
  }
  throw std::runtime_error("cannot read to the end");
}

TempDir::TempDir() : path_(std::filesystem::temp_directory_path() / ("stoker é " + random_hex(6))) {
  std::filesystem::create_directory(path_);
}

TempDir::~TempDir() { (void)local_file_system().remove(path_); }

Path TempDir::write(const Path& name, std::string_view contents) const {
  Path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  must(local_file_system().replace(file, bytes_of(contents), Durability::kUnsynced));
  return file;
}

TestStack::TestStack(std::string_view config)
    : stack_{.home = folder_.path()}, home_(must(Home::find(folder_.path()))) {
  folder_.write("stoker.toml", config);
}

TestStack::~TestStack() {
  for (auto daemon = kDaemons.rbegin(); daemon != kDaemons.rend(); ++daemon) {
    if (!stop_daemon(home_, *daemon, Deadline::after(10s))) {
      kill(*daemon);
    }
    // Sanitizers report on the daemon's standard error.
    const auto log = read_file(local_file_system(), home_.log_file(*daemon), mebibytes(64));
    if (log && (log->find("Sanitizer") != std::string::npos ||
                log->find("runtime error:") != std::string::npos)) {
      ADD_FAILURE() << *log;
    }
  }
}

pid_t TestStack::pid(Daemon daemon) const { return status_of(stack_, daemon)->getPid(); }

void TestStack::stop(Daemon daemon) const {
  must(stop_daemon(home_, daemon, Deadline::after(60s)));
}

void TestStack::kill(Daemon daemon) const {
  if (const auto holder = home_.endpoint(daemon).holder()) {
    if (const auto process = watch_process(*holder)) {
      ::kill(*holder, SIGKILL);
      wait_readable(process->get(), Deadline::after(60s));
    }
  }
}

double TestStack::metric(Daemon daemon, std::string_view series) const {
  const std::string page = scrape(status_of(stack_, daemon)->getMetricsUrl());
  const std::size_t at = page.find(fmt::format("\n{} ", series));
  if (at == std::string::npos) {
    throw std::runtime_error(fmt::format("there is no series {}", series));
  }
  return std::stod(page.substr(at + series.size() + 2));
}

}  // namespace stoker::testing
