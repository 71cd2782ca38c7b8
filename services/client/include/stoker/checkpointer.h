#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stoker/dlpack.h"
#include "stoker/result.h"
#include "stoker/stack.h"

namespace stoker::checkpoint {

class Save;

/// A tensor in host memory, of any strides. Python and stock DCP find it under `name`.
struct NamedTensor {
  std::string name;
  dlpack::Tensor tensor;
};

struct Options {
  std::uint64_t keep = 0;        ///< How many committed steps to keep; 0 keeps all.
  std::uint64_t keep_every = 0;  ///< Steps that are multiples of this are also kept.
  /// Only one step in this many goes straight to storage. The others stay in the stager's memory.
  /// One of those is written if it is waited for, or if it is the newest at `close` or at a crash.
  std::uint64_t storage_every = 1;
  /// Whether to skip a save that would otherwise wait for storage to finish with earlier ones.
  bool skip_when_behind = false;
  /// Whether the first save may be at or below an existing step even though `restore` was not
  /// called.
  bool overwrite = false;
  /// Called from `save`, `restore` and `close` with trouble that is not a failure: a missed or
  /// damaged step, NaNs, or memory that is short or not locked. If this is empty, warnings go to
  /// standard error.
  std::function<void(const std::string&)> warn = {};
};

/// A handle to one save, which its copies share. It is thread-safe, and may outlive its
/// checkpointer.
class SaveHandle {
 public:
  std::int64_t step() const;
  bool skipped() const;
  /// Returns once the step is durable, or with the reason why it never will be.
  Status wait() const;

 private:
  friend class Checkpointer;
  explicit SaveHandle(std::shared_ptr<Save> save) : save_(std::move(save)) {}
  std::shared_ptr<Save> save_;
};

/// Where a step was read from, nearest first.
enum class Source : std::uint8_t {
  kMemory,  ///< This host's stager.
  kPeer,    ///< The stager of another host.
  kStorage,
};

struct Restored {
  std::int64_t step = 0;
  Source source = Source::kStorage;
  /// What is wrong with each newer step that was passed over.
  std::vector<Error> passed_over{};
};

/// Saves and restores one process's tensors, as `directory/step-<n>`. Not thread-safe.
class Checkpointer {
 public:
  /// Creates nothing until the first save. The directory may be s3://BUCKET/PREFIX.
  static Result<Checkpointer> open(const Stack& stack, const std::filesystem::path& directory,
                                   Options options = {});

  Checkpointer(Checkpointer&&) noexcept;
  Checkpointer& operator=(Checkpointer&&) noexcept;
  /// Closes the checkpointer if it is still open, and so does a call of `exit`. A failure then goes
  /// to standard error, and turns the process's exit status from 0 into 1.
  ~Checkpointer();

  /// Has the stager allocate, in the background, the memory for saves of tensors like these, so
  /// that the first save is as quick as later ones.
  Status reserve(std::span<const NamedTensor> tensors);

  /// Copies the tensors into the stager's memory. On success the step survives this process, and
  /// the tensors may change. If an earlier save failed and nobody waited for it, that failure is
  /// returned here, after this step has been staged.
  Result<SaveHandle> save(std::int64_t step, std::span<const NamedTensor> tensors);

  /// Fills the tensors from `step`, or else from the newest intact step. It returns nothing if
  /// there is no checkpoint. Names, dtypes and shapes are checked before anything is overwritten,
  /// and every byte is checked against its checksum. The checkpoint may hold other names too.
  Result<std::optional<Restored>> restore(std::span<const NamedTensor> tensors,
                                          std::optional<std::int64_t> step = {});

  /// Restores `step`, and makes it the newest for good: a restart resumes from it even if this job
  /// saves nothing more.
  Result<Restored> rewind(std::span<const NamedTensor> tensors, std::int64_t step);

  /// Waits until the newest step is durable, and returns the failures that nobody waited for.
  Status close();

 private:
  struct State;
  explicit Checkpointer(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace stoker::checkpoint
