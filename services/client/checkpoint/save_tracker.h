#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "services/client/checkpoint/target.h"
#include "services/contracts/checkpoint/directory_view.h"
#include "services/contracts/checkpoint/plan.h"
#include "services/contracts/checkpoint/quality.h"
#include "services/contracts/checkpoint/slot.h"

namespace stoker::checkpoint {

/// The state of a save as its client knows it. A save is *pending* while it is `kStaged`, which is
/// from its sealing until the stager reports how it ended.
enum class SaveState : uint8_t { kFilling, kStaged, kDurable, kSkipped, kFailed };

std::string_view to_string(SaveState state);

/// Everything that is needed to hand one save to a stager. It is kept while the save is pending, so
/// that it can be submitted again if the stager dies.
struct Submission {
  uint64_t sequence = 0;
  int64_t step = 0;
  uint64_t saved_at = 0;
  Target target = {};
  DirectoryView directory = {};  ///< The directory that the save changes.
  std::string directory_id = {};
  bool durable = true;  ///< False if the step is to stay in memory only.
  std::shared_ptr<const Plan> plan = {};
  TailSizes sizes = {};
  Checksums checksums = {};
  std::shared_ptr<const Slot> slot = {};  ///< Null if it was written through, or the slot is gone.
  uint64_t stamp = 0;  ///< The slot has this stamp for as long as it holds this save.
  Quality quality = {};
};

/// Tracks the state of a writer's saves, the failures and warnings that the job has yet to hear of,
/// and the slots that the writer has mapped. Thread-safe. It never calls the stager, so no method
/// blocks for long.
class SaveTracker {
 public:
  /// One save's record, which its `Save` shares. Once the save has been handed to the caller, only
  /// the tracker may change it, under its lock.
  struct Entry {
    SaveState state = SaveState::kFilling;
    Status outcome;
    bool reported = false;  ///< The caller has been given `outcome`.
    Submission submission;
  };

  [[nodiscard]] SaveState state(const Entry& entry) const;
  /// Returns the save's slot while it is being filled, and otherwise null.
  [[nodiscard]] std::shared_ptr<const Slot> slot(const Entry& entry) const;
  /// Returns how a finished save ended, and marks it so that `unreported_failure` leaves it out.
  Status report(Entry& entry);
  /// Returns, as one error, the failures that have not been reported yet, and marks them reported.
  Status unreported_failure();
  /// Has `unreported_failure` say that storage is too far behind.
  void note_overdue(Error why);
  /// Fails if the newest sealed save was passed over, and nobody has been told of that.
  Status check_newest();
  void warn(std::string warning);
  /// Returns and clears the warnings, including one for the latest step that was meant for storage
  /// and was skipped.
  std::vector<std::string> take_warnings();

  /// Notes the checksums of the plan's tensors with those indices, for a save that is being filled.
  void note_checksums(Entry& entry, std::span<const size_t> tensors,
                      std::span<const uint32_t> crcs);
  /// Stamps the slot, if there is one, and makes the save pending. Fails unless it was being
  /// filled.
  Result<Submission> stage(const std::shared_ptr<Entry>& entry, uint64_t saved_at);
  /// Ends a save that is still being filled. Returns false if it is in any other state.
  bool give_up(Entry& entry, SaveState state, Error why);
  /// Records how a pending save ended. It does nothing if the save is not pending.
  void finish(uint64_t sequence, SaveState state, Status outcome);
  /// Notes that a pending save is now meant for storage, in case it has to be submitted again.
  void make_durable(uint64_t sequence);

  /// These two return the pending saves, oldest first.
  [[nodiscard]] std::vector<uint64_t> pending_sequences() const;
  [[nodiscard]] std::vector<Submission> pending() const;

  [[nodiscard]] std::vector<std::shared_ptr<const Slot>> slots() const;
  [[nodiscard]] std::shared_ptr<const Slot> find_slot(uint64_t id) const;
  /// Adds a slot and returns it. If another thread has added one with that id, it returns that one.
  std::shared_ptr<const Slot> add_slot(std::shared_ptr<const Slot> slot);
  /// Forgets every slot whose id is not listed, so that it is unmapped once nothing else uses it.
  void keep_slots(const std::vector<uint64_t>& ids);

 private:
  mutable std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Entry>> pending_;
  std::vector<std::shared_ptr<Entry>> failures_;
  std::shared_ptr<Entry> newest_;
  std::optional<Error> overdue_;
  std::vector<std::string> warnings_;
  /// The warning about the newest step that was meant for storage and was skipped.
  std::optional<std::string> passed_over_;
  std::map<uint64_t, std::shared_ptr<const Slot>> slots_;
};

}  // namespace stoker::checkpoint
