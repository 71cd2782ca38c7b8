#pragma once

#include <memory>
#include <stop_token>

#include "compile_worker/input_store.h"
#include "compile_worker/workspace.h"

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

  /// Its errors are those of `Workspace::run`.
  virtual Result<Product> build(const ReadyJob& ready, const Limits& limits,
                                const std::stop_token& stop) = 0;

  const Installation& installation() const { return installation_; }

 protected:
  /// A workspace that shows the job's headers and libraries.
  Result<Workspace> open_workspace(const ReadyJob& ready) const {
    STOKER_ASSIGN(Workspace workspace, Workspace::create(workshop_, installation_, root_.path()));
    workspace.show(kHeaderDirectory, ready.headers->directory.path());
    workspace.show(kLibraryDirectory, ready.libraries->directory.path());
    return workspace;
  }

 private:
  const Workshop& workshop_;
  Installation installation_;
  TemporaryDirectory root_;
};

}  // namespace stoker::compile
