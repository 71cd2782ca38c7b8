#pragma once

#include <functional>

#include "services/client/checkpoint/writer.h"
#include "services/contracts/checkpoint/steps.h"

namespace stoker::checkpoint {

/// The two parts of a restore that differ between the C++ client and the Python one.
struct RestoreHooks {
  /// Exchanges `own` with the other ranks, and returns every rank's text in order of rank. It is
  /// not called in a job of one rank.
  std::function<Result<std::vector<std::string>>(const std::string& own)> gather;
  /// Loads one step into the state. If it fails, it must do so with the same code on every rank.
  /// After `Corrupt` the next step is tried, and after `NotFound` the directory is listed again.
  std::function<Status(const Step&)> fill;
  bool only_checks = false;  ///< Whether `fill` has no state to change.
};

struct RestoreOptions {
  std::optional<int64_t> step = {};  ///< If given, only this step is tried.
  bool rewind = false;  ///< Once the chosen step is restored, records that it is the newest.
  bool best = false;    ///< Takes the step with the best score, and not the newest.
  /// Whether a high score is better. By default it is as the job that saved the steps had it.
  std::optional<bool> prefers_high = {};

  [[nodiscard]] bool chooses_step() const { return step || best; }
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
