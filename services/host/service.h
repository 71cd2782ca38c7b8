#pragma once

#include <cstdint>
#include <functional>

#include "common/clock.h"
#include "common/event_loop.h"
#include "common/files/file_system.h"
#include "common/process/subprocess.h"
#include "services/host/metrics.h"
#include "services/host/settings.h"
#include "services/rpc/server.h"
#include "services/stack/home.h"
#include "stoker/stack.h"

namespace stoker::host {

/// What the shell provides to a service. All that it refers to outlives the service.
struct Context {
  EventLoop& loop;
  rpc::Server& server;
  Metrics& metrics;
  FileSystem& files;
  Launcher& launcher;
  const Clock& clock;
  Home home;
  /// The stack through which this daemon reaches the others.
  Stack stack;
  /// Whether a client or `stoker up` started this daemon, as opposed to an operator or systemd.
  bool is_private = false;
};

/// How a private daemon makes way for a new one, once its program has changed on disk.
enum class Succession : std::uint8_t {
  /// Jobs lose nothing by using it, so it serves on until it has neither clients nor work.
  kWhenUnused,
  /// It could serve no new client without its installation. So a new daemon starts at once, and
  /// this one stays only for the clients that it has.
  kSideBySide,
};

/// What makes one daemon differ from the others. Every call comes on the loop's thread.
class Service {
 public:
  virtual ~Service() = default;

  /// Names the keys of this daemon's config section, and where their values go.
  virtual void declare(Settings& settings) = 0;
  /// Opens what it needs and registers its handlers. Clients are let in once this succeeds.
  virtual Status start(const Context& context) = 0;
  /// Called after SIGHUP, once the declared variables hold their new values.
  virtual void reload() {}
  /// Called at SIGTERM, and when an idle private daemon exits. It should finish or flush what is
  /// under way and then call `done`, from any thread. Requests keep coming meanwhile.
  virtual void drain(const std::function<void()>& done) { done(); }
  /// Whether work is under way that should keep a private daemon with no clients alive.
  virtual bool busy() const { return false; }
  /// Whether stopping now would lose something, even if no client is connected.
  virtual bool holds_work() const { return busy(); }
  virtual Succession succession() const { return Succession::kWhenUnused; }
  /// Returns why the daemon cannot do its job, or success if it can. It is called every second, so
  /// it must be quick.
  virtual Status health() const { return {}; }
};

}  // namespace stoker::host
