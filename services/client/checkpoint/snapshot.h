#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/shared_memory.h"
#include "services/client/checkpoint/part_reader.h"
#include "services/contracts/checkpoint/piece_map.h"
#include "services/contracts/checkpoint/steps.h"
#include "stoker/checkpointer.h"
#include "stoker/stack.h"

namespace stoker::checkpoint {

/// A region of a saved tensor, and where in this process it goes.
struct ReadRequest {
  std::string key;                    ///< The tensor's key.
  std::byte* to = nullptr;            ///< Where the region's first element goes.
  std::optional<Box> region = {};     ///< If absent, the whole tensor.
  std::optional<Shape> strides = {};  ///< Those of `to`, in elements. If absent, it is dense.
};

/// A checkpoint that is open for reading, from memory or from storage. Not thread-safe.
///
/// Everything that is read is checked against its checksum. Damage gives `Corrupt`, naming the file
/// and the tensor's key, and the destinations may by then be partly overwritten. A step that has
/// been pruned or replaced gives `NotFound`. Where a method takes a `rank`, that is the saving rank
/// whose per-rank items are meant.
class Snapshot {
 public:
  /// When the ranks' indexes are read.
  enum class Indexes : uint8_t {
    kAll,
    /// Each is read when a call needs it, if the step has a `PieceMap`. Then any call may fail as
    /// `open` can.
    kAsNeeded,
  };

  /// Opens a step. Each part comes from the memory of a stager if that has it, or else from that
  /// stager's peer, or else from storage. `memory` says which stack's stager to ask, and without it
  /// only storage is used. `files` must outlive the snapshot.
  static Result<std::unique_ptr<Snapshot>> open(FileSystem& files, const Step& step,
                                                const std::optional<Stack>& memory,
                                                Indexes indexes = Indexes::kAll);
  ~Snapshot();

  /// The parts that have been opened so far.
  [[nodiscard]] const Contents& contents() const { return contents_; }
  Status open_all_parts();
  /// Opens enough parts for `contents` to have the first piece of each key that `rank` sees.
  Status open_first_pieces(uint32_t rank);
  /// Returns the furthest source that a tensor has been read from, where memory is nearest and
  /// storage is furthest. Before any read, it is the nearest source that has a part.
  [[nodiscard]] Source source() const { return furthest_read_.value_or(nearest_); }

  /// Returns the description of the state's nesting that the rank saved with its items.
  Result<std::string> structure(uint32_t rank);
  /// Returns the saved bytes of items that are not tensors, in the order of `keys`.
  Result<std::vector<std::string>> values(std::span<const std::string> keys, uint32_t rank);
  /// Copies regions of tensors into place, however the saving ranks had divided them.
  Status read(std::span<const ReadRequest> requests, uint32_t rank);

  /// Reads every byte of every file, and returns all that is wrong.
  std::vector<Error> verify(const Progress& progress);

  /// Returns the borrowed slots to the stager. Later reads go to storage.
  void close();

 private:
  /// A payload to read and check, and where its bytes go.
  struct WantedPayload {
    uint32_t rank;
    std::optional<uint32_t> item;  ///< Its position in the part, or nothing for the structure.
    Scatter destination;
  };

  Snapshot(FileSystem& files, Step step);
  Status open_part(uint32_t rank);
  Status open_parts(std::span<const uint32_t> ranks);
  /// Returns a key's pieces as `rank` sees it, of which there is at least one if the key exists.
  Result<std::span<const Contents::Piece>> find(const std::string& key, uint32_t rank);
  /// Opens the parts that hold a region of a tensor.
  Status open_region(const std::string& key, uint32_t rank, const Box& region);
  Result<Part> borrow(uint32_t rank);
  Result<Part> open_at_peer(uint32_t rank);
  Result<Part> open_stored(uint32_t rank);
  [[nodiscard]] Source source_of(uint32_t rank) const;
  /// Returns the index that goes with `source_of(rank)`. A split part lies in its files otherwise
  /// than in a slot, so one that was opened in memory needs its stored index to be read from
  /// storage.
  Result<const Part*> part_to_read(uint32_t rank);
  Status fetch(std::vector<WantedPayload> wants);
  Status fetch_from_part(uint32_t rank, std::span<WantedPayload> wants);
  Status read_data(const Part& part, uint32_t file, std::span<Extent> extents,
                   const Progress& progress);
  void verify_data(const Part& part, uint32_t file, const Progress& progress,
                   std::vector<Error>& problems);
  [[nodiscard]] Error explain_missing(const Error& error) const;
  [[nodiscard]] Result<std::unique_ptr<File>> open_data(const Part& part, uint32_t file) const;
  [[nodiscard]] Path data_path(const Part& part, uint32_t file) const;
  [[nodiscard]] Error damaged(const Part& part, std::optional<uint32_t> item) const;

  FileSystem& files_;
  Step step_;
  std::shared_ptr<rpc::Channel> stager_;
  std::vector<std::optional<SharedMemory>> borrowed_;  ///< The slots borrowed, by rank.
  /// The first few data files, by rank and number. They are held open, so that they can still be
  /// read if a job prunes the step meanwhile.
  std::map<std::pair<uint32_t, uint32_t>, std::unique_ptr<File>> data_files_;
  /// The ranks whose indexes came from a stager, with their stored ones once those are needed.
  std::map<uint32_t, std::optional<Part>> opened_in_memory_;
  Contents contents_;
  PieceMap map_;
  bool has_all_parts_ = false;
  Source nearest_ = Source::kStorage;
  std::optional<Source> furthest_read_;
};

}  // namespace stoker::checkpoint
