#pragma once

#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "common/fd.h"
#include "tests/cpp/support/disk/synced_tree.h"

namespace stoker::testing {

/// A fresh folder in shared memory, where thousands of small files and their syncs cost little.
class MemoryFolder {
 public:
  MemoryFolder();
  MemoryFolder(const MemoryFolder&) = delete;
  MemoryFolder& operator=(const MemoryFolder&) = delete;
  ~MemoryFolder();

  [[nodiscard]] const Path& path() const { return path_; }

 private:
  Path path_;
};

/// A folder whose every change by the faulty daemons is counted, may be failed, and may be
/// preceded by a power cut. A cut stops nothing: it yields the images that it could have left, so
/// one run shows a crash at every point. Thread-safe.
class SimulatedDisk {
 public:
  struct Trial {
    /// Which change fails, counting from 1.
    int failing = 0;
    bool cut_before_each_change = false;
    /// `kSyncFile` or `kSyncDirectory`, for a disk that only pretends to do those.
    std::string_view ignored = {};
    /// Asked at each cut: has the daemon said by now that the work is durable?
    std::function<bool()> is_acknowledged = [] { return false; };
  };

  struct Cut {
    std::string when;
    bool acknowledged = false;
  };

  struct Outcome {
    /// Each an operation, a space and a path.
    std::vector<std::string> changes;
    /// The change that was failed, if the trial came that far.
    std::string failed;
    /// Valid while the disk lives. Each has the strictest cut that could have left it.
    std::map<DiskImage, Cut> images;
  };

  /// For the daemons of these homes, in place of any earlier disk.
  explicit SimulatedDisk(const std::vector<Path>& homes);
  ~SimulatedDisk();

  [[nodiscard]] const Path& root() const { return root_; }

  void begin(Trial trial);
  /// Of this trial, so far.
  std::vector<std::string> changes();
  /// Between two changes.
  void cut(std::string_view when);
  /// With a last cut.
  Outcome end();

 private:
  void serve(const Fd& connection);
  void record_cut(std::string_view when);

  MemoryFolder folder_;
  Path root_ = folder_.path();
  Fd listener_;
  std::mutex mutex_;
  SyncedTree tree_{root_};
  Trial trial_;
  Outcome outcome_;
  std::jthread server_;
};

/// What is wrong with the image in `root`; empty if nothing.
using ImageJudge = std::function<std::string(const Path& root, bool acknowledged)>;

/// The first thing wrong with any image, and how it came about; empty if nothing.
std::string first_fault(const SimulatedDisk::Outcome& outcome, const ImageJudge& judge);

}  // namespace stoker::testing
