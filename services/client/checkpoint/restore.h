#pragma once

#include <functional>

#include "services/client/checkpoint/writer.h"
#include "services/contracts/checkpoint/steps.h"

namespace stoker::checkpoint {

/// All that a language's client adds to a restore.
struct RestoreHooks {
  /// Returns every rank's text in order of rank. It is not called in a job of one rank.
  std::function<Result<std::vector<std::string>>(const std::string& own)> gather;
  /// Loads one step into the state, and must fail with the same code on every rank. `Corrupt` has
  /// the next step tried, and `NotFound` has the directory listed again.
  std::function<Status(const Step&)> fill;
};

struct RestoreOptions {
  std::optional<int64_t> step = {};  ///< Takes this step or fails.
  bool rewind = false;               ///< Makes `step` the newest for good, once it is restored.
};

struct RestoreOutcome {
  std::optional<int64_t> step;  ///< Absent if the directory holds no checkpoint.
  /// What is wrong with each newer step that was passed over.
  std::vector<Error> passed_over;
  std::vector<std::string> warnings;
};

/// Restores the best step of the writer's directory, and tells the writer what the job has now
/// seen there. Every rank calls it, and all get the same outcome.
Result<RestoreOutcome> restore_step(Writer& writer, const RestoreOptions& options,
                                    const RestoreHooks& hooks);

}  // namespace stoker::checkpoint
