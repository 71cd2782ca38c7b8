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
#include "services/contracts/checkpoint/slot.h"

namespace stoker::checkpoint {

enum class SaveState : uint8_t { kFilling, kStaged, kDurable, kSkipped, kFailed };

std::string_view to_string(SaveState state);

/// All that it takes to hand one save to a stager, or to its successor.
struct Submission {
  uint64_t sequence = 0;
  int64_t step = 0;
  uint64_t saved_at = 0;
  Target target = {};
  DirectoryView directory = {};  ///< The one that the save changes.
  std::string directory_id = {};
  bool durable = true;
  std::shared_ptr<const Plan> plan = {};
  TailSizes sizes = {};
  Checksums checksums = {};
  std::shared_ptr<const Slot> slot = {};
  uint64_t stamp = 0;
};

/// What a writer knows of its saves, and which slots it has mapped. Thread-safe; it never waits.
class SaveTracker {
 public:
  /// One save's place in the ledger. Only the ledger reads or writes it.
  struct Entry {
    SaveState state = SaveState::kFilling;
    Status outcome;
    bool reported = false;
    Submission submission;
  };

  [[nodiscard]] SaveState state(const Entry& entry) const;
  /// The save's slot while it is being filled, else null.
  [[nodiscard]] std::shared_ptr<const Slot> slot(const Entry& entry) const;
  /// How a finished save ended. `unreported_failure` will not repeat it.
  Status report(Entry& entry);
  Status unreported_failure();
  /// Has `unreported_failure` say that storage is too far behind.
  void note_overdue(Error why);
  /// Fails if the newest sealed save was passed over, and nobody has been told of that.
  Status check_newest();
  void warn(std::string warning);
  /// Once, what `warn` was given, and the latest step that was staged for storage and then skipped.
  std::vector<std::string> take_warnings();

  /// Notes the checksums of the plan's tensors with those indices, for a save that is being filled.
  void note_checksums(Entry& entry, std::span<const size_t> tensors,
                      std::span<const uint32_t> crcs);
  /// Stamps the slot, if there is one, and makes the save pending. Fails unless it was being
  /// filled.
  Result<Submission> stage(const std::shared_ptr<Entry>& entry, uint64_t saved_at);
  /// Ends a save that is being filled; false if it was not.
  bool give_up(Entry& entry, SaveState state, Error why);
  /// Ends a pending save; does nothing for any other.
  void finish(uint64_t sequence, SaveState state, Status outcome);
  void make_durable(uint64_t sequence);

  /// Oldest first.
  [[nodiscard]] std::vector<uint64_t> pending_sequences() const;
  [[nodiscard]] std::vector<Submission> pending() const;

  [[nodiscard]] std::vector<std::shared_ptr<const Slot>> slots() const;
  [[nodiscard]] std::shared_ptr<const Slot> find_slot(uint64_t id) const;
  /// Returns the slot of that id that was added first.
  std::shared_ptr<const Slot> add_slot(std::shared_ptr<const Slot> slot);
  /// Forgets all other slots.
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
