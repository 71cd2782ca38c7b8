#pragma once

#include <memory>
#include <stop_token>

#include "compile_worker/queue/input_store.h"
#include "compile_worker/sandbox/workspace.h"

namespace stoker::compile {

class Toolchain;

/// A job whose toolchain and inputs are all here.
struct ReadyJob {
  Job job;
  cache::Key key;
  std::shared_ptr<Toolchain> toolchain;
  std::shared_ptr<const Tree> headers;
  std::shared_ptr<const Tree> libraries;
};

/// One installation of one kind of compiler. Thread-safe.
class Toolchain {
 public:
  Toolchain(const Workshop& workshop, Installation installation, TemporaryDirectory root)
      : workshop_(workshop), installation_(std::move(installation)), root_(std::move(root)) {}
  virtual ~Toolchain() = default;

  /// Its errors are those of `verdict`.
  virtual Result<Product> build(const ReadyJob& ready, const Limits& limits,
                                const std::stop_token& stop) = 0;

  /// Ends the processes that have been waiting for a job for this long.
  virtual void cool(Duration /*idle*/) {}

  bool has_whole_root() const { return workshop_.sandbox.is_whole(root_.path(), installation_); }
  const Installation& installation() const { return installation_; }

 protected:
  const Workshop& workshop() const { return workshop_; }
  Result<Workspace> open_workspace() const {
    return Workspace::create(workshop_, installation_, root_.path());
  }
  /// A workspace that shows the job's headers and libraries.
  Result<Workspace> open_workspace(const ReadyJob& ready) const;
  /// Runs `command`, followed by the name of its output, the job's source and its flags.
  Result<Product> run_on_source(std::vector<std::string> command, const ReadyJob& ready,
                                const Limits& limits, const std::stop_token& stop) const;

 private:
  const Workshop& workshop_;
  Installation installation_;
  TemporaryDirectory root_;
};

}  // namespace stoker::compile
