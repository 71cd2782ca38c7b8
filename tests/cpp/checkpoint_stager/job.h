#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "services/client/checkpoint/catalog.h"
#include "services/client/checkpoint/restore.h"
#include "services/client/checkpoint/save.h"
#include "services/client/checkpoint/writer.h"
#include "stoker/checkpointer.h"
#include "tests/cpp/support/expect.h"
#include "tests/cpp/support/test_stack.h"

namespace stoker::checkpoint {

using testing::eventually;
using testing::fails;
using testing::must;
using testing::TempDir;

class Rank;

/// A host with a stager whose storage can be made to misbehave.
class Node {
 public:
  explicit Node(const std::string& stager_config = "");
  ~Node();

  [[nodiscard]] const Stack& stack() const { return stack_; }
  /// One of the lines that faulty_stager.cpp lists, in place of the last.
  void fault(std::string_view rule) const;
  void mend() const { fault(""); }
  [[nodiscard]] bool met_fault() const;
  void await_fault() const;
  /// Forgets the stager's reads so far, and has it note those from now on.
  void watch_reads() const;
  /// Counts those that match a shell pattern. Each is "open PATH" or "list PATH".
  [[nodiscard]] int count_reads(const std::string& pattern) const;

  [[nodiscard]] pid_t pid() const;
  void kill() const { daemons_.kill(Daemon::kStager); }
  /// Ends both, as a power cut would. A rank that outlived its stager for a moment could hand its
  /// saves to the next one, from the thread that reserves its slots.
  void kill_with(Rank& rank) const;
  void stop() const { daemons_.stop(Daemon::kStager); }
  /// The series "stoker_stager_<name>".
  [[nodiscard]] double metric(std::string_view name) const;
  [[nodiscard]] double slot_bytes() const;

 private:
  testing::TestStack daemons_;
  Stack stack_;
};

inline constexpr int64_t kElements = 3000;

/// The elements that each rank has of two more tensors: "frozen", which always holds `kFrozen`, and
/// "trained", which holds what "w" does.
struct OtherTensors {
  static constexpr float kFrozen = 7;

  int64_t frozen = 0;
  int64_t trained = 0;
};

/// A rank that saves its share of the float tensor "w". Destroying it is its death.
class Rank {
 public:
  Rank(const Node& node, const WriterOptions& options, int64_t elements = kElements,
       OtherTensors others = {});

  Writer* operator->() const { return writer_.get(); }
  void die() { writer_ = nullptr; }

  /// Begins a save and copies `value` into every element.
  Result<std::shared_ptr<Save>> fill(int64_t step, float value, bool durable = true,
                                     const Path& path = {}) const;
  Result<std::shared_ptr<Save>> try_save(int64_t step, float value, bool durable = true) const;
  std::shared_ptr<Save> save(int64_t step, float value, bool durable = true) const;
  /// Saves and waits.
  Status commit(int64_t step, float value) const;

  /// Chooses a step as a restore does, and reads nothing. It is for a job of one rank.
  [[nodiscard]] Result<RestoreOutcome> restore() const;

  [[nodiscard]] const Plan& plan() const { return *plan_; }

 private:
  std::shared_ptr<Writer> writer_;
  std::shared_ptr<const Plan> plan_;
};

Status wait(const std::shared_ptr<Save>& save);

struct Loaded {
  int64_t step = -1;  ///< If there is no checkpoint.
  float value = 0;

  friend bool operator==(const Loaded&, const Loaded&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Loaded& loaded) {
    return out << "step " << loaded.step << " holding " << loaded.value;
  }
};

/// A directory of steps, and a node.
class Job : public ::testing::Test {
 protected:
  explicit Job(const std::string& stager_config = "") : node_(stager_config) {}

  /// Restores "w", and fails the test unless every element is the same.
  Loaded load(std::optional<int64_t> step = {}, int64_t elements = kElements);
  Result<std::optional<Restored>> restore(std::vector<float>& into,
                                          std::optional<int64_t> step = {});
  /// Such as "2 committed, 1 incomplete", from storage alone.
  [[nodiscard]] std::string stored() const;
  [[nodiscard]] std::vector<std::string> files_of(int64_t step) const;
  [[nodiscard]] Path data_file(int64_t step) const;

  TempDir folder_;
  Path directory_ = folder_.path() / "run";
  Node node_;
  bool from_memory_ = false;           ///< Of the last `load`.
  std::vector<std::string> warnings_;  ///< Of the last `restore`.
};

std::vector<Step> stored_steps(const Path& directory);

void flip_byte(const Path& path, uint64_t offset);

}  // namespace stoker::checkpoint
