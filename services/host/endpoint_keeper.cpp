#include "services/host/endpoint_keeper.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "services/host/log.h"
#include "services/rpc/recall.h"

namespace stoker::host {
namespace {

constexpr Duration kLongestRecall = 30s;

Fd pin(const Path& path) { return Fd(::open(path.c_str(), O_PATH | O_CLOEXEC)); }

/// Whether the path still leads to the open file. An error that leaves that in doubt counts as yes,
/// since locking the same file anew would release the lock when the first descriptor closes.
bool is_at(const Fd& file, const Path& path) {
  struct stat held{};
  struct stat named{};
  if (::stat(path.c_str(), &named) != 0) {
    return errno != ENOENT && errno != ENOTDIR && errno != ESTALE;
  }
  return ::fstat(file.get(), &held) == 0 && held.st_dev == named.st_dev &&
         held.st_ino == named.st_ino;
}

}  // namespace

Status EndpointKeeper::lock(const Home& home, Daemon daemon, std::string note) {
  home_ = home;
  daemon_ = daemon;
  endpoint_ = home.endpoint(daemon);
  note_ = std::move(note);
  if (!endpoint_.holder()) {
    STOKER_TRY(rpc::recall(endpoint_, Deadline::after(kLongestRecall)));
  }
  return take_lock();
}

Status EndpointKeeper::take_lock() {
  STOKER_TRY(home_.create_for(daemon_));
  STOKER_ASSIGN(lock_, endpoint_.lock());
  parent_ = pin(endpoint_.directory.parent_path());
  // The note is only a hint, so a full disk need not keep the daemon from starting.
  if (::ftruncate(lock_.get(), 0) == 0) {
    (void)write_all(lock_.get(), bytes_of(note_));
  }
  return {};
}

Status EndpointKeeper::listen(EventLoop& loop, rpc::Server& server,
                              std::function<void()> on_recall) {
  loop_ = &loop;
  server_ = &server;
  if (Result<Fd> recalls = rpc::listen_for_recalls(endpoint_)) {
    recalls_ = *std::move(recalls);
    STOKER_TRY(loop.watch(recalls_.get(), [this, on_recall = std::move(on_recall)] {
      const Fd client(::accept4(recalls_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      on_recall();
    }));
  } else {
    log::warning("clients will not find this daemon if its sockets are deleted: {}",
                 recalls.error().message);
  }
  return bind_sockets();
}

Status EndpointKeeper::bind_sockets() {
  STOKER_TRY(server_->listen(endpoint_));
  for (const Path& socket : endpoint_.socket_files()) {
    sockets_[socket] = pin(socket);
  }
  return {};
}

bool EndpointKeeper::has_sockets() const {
  return std::ranges::all_of(sockets_,
                             [](const auto& socket) { return is_at(socket.second, socket.first); });
}

bool EndpointKeeper::is_intact() const {
  return is_at(lock_, endpoint_.lock_file()) && has_sockets();
}

bool EndpointKeeper::has_folder() const { return ::access(endpoint_.directory.c_str(), F_OK) == 0; }

bool EndpointKeeper::has_lost_home() const {
  return !home_.is_system() && !is_at(parent_, endpoint_.directory.parent_path());
}

Status EndpointKeeper::mend() {
  if (!is_at(lock_, endpoint_.lock_file())) {
    STOKER_TRY(take_lock());
  }
  return has_sockets() ? Status() : bind_sockets();
}

void EndpointKeeper::hold_recalls() {
  if (recalls_) {
    loop_->unwatch(recalls_.get());
  }
}

void EndpointKeeper::release() {
  server_->stop_listening();
  hold_recalls();
  recalls_.reset();
  lock_.reset();
}

}  // namespace stoker::host
