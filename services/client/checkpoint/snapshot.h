#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/shared_memory.h"
#include "services/client/checkpoint/part_reader.h"
#include "services/contracts/checkpoint/contents.h"
#include "services/contracts/checkpoint/steps.h"
#include "stoker/checkpointer.h"
#include "stoker/stack.h"

namespace stoker::checkpoint {

/// A region of a saved tensor, and where in this process it goes.
struct ReadRequest {
  std::string key;
  std::byte* to = nullptr;
  std::optional<Box> region = {};     ///< All of it, if absent.
  std::optional<Shape> strides = {};  ///< The destination's, in elements. Dense, if absent.
};

/// An open checkpoint. Whatever is read is checked; damage is `Corrupt`, naming the file and the
/// key, and destinations may by then be partly overwritten. `rank` is the saving rank whose
/// per-rank items are meant. A step that has been pruned or replaced is `NotFound`. Not
/// thread-safe.
class Snapshot {
 public:
  /// Takes each part from the stager of `memory`, or else from its peer, or else from storage.
  static Result<std::unique_ptr<Snapshot>> open(FileSystem& files, const Step& step,
                                                const std::optional<Stack>& memory);
  ~Snapshot();

  [[nodiscard]] const Contents& contents() const { return *contents_; }
  /// The furthest that a tensor has been read from. Until then, the nearest that has a part.
  [[nodiscard]] Source source() const { return source_; }

  Result<std::string> structure(uint32_t rank);
  Result<std::vector<std::string>> values(std::span<const std::string> keys, uint32_t rank);
  Status read(std::span<const ReadRequest> requests, uint32_t rank);

  /// Reads every byte of every file, and returns all that is wrong.
  std::vector<Error> verify(const Progress& progress);

  /// Gives the stager's memory back. Later reads go to storage.
  void close();

 private:
  /// A payload to check, and a place that wants it.
  struct WantedPayload {
    uint32_t rank;
    Payload payload;
    std::string_view key;  ///< Empty for the structure.
    Scatter destination;
  };

  Snapshot(FileSystem& files, Step step);
  Result<Part> borrow(uint32_t rank);
  Result<Part> open_at_peer(uint32_t rank);
  Result<Part> open_stored(uint32_t rank);
  [[nodiscard]] Source source_of(uint32_t rank) const;
  Status fetch(std::vector<WantedPayload> wants);
  Status read_part(uint32_t rank, std::span<Extent> extents, const Progress& progress);
  void verify_part(const Part& part, const Progress& progress, std::vector<Error>& problems);
  [[nodiscard]] Error explain_missing(const Error& error) const;
  [[nodiscard]] Result<std::unique_ptr<File>> open_data(uint32_t rank) const;
  [[nodiscard]] Path data_path(uint32_t rank) const;
  [[nodiscard]] Error damaged(uint32_t rank, std::string_view key) const;

  FileSystem& files_;
  Step step_;
  std::shared_ptr<rpc::Channel> stager_;
  std::vector<std::optional<SharedMemory>> borrowed_;  ///< By rank, as is the next.
  /// Held open, up to a limit, so that a job that prunes the step meanwhile does no harm.
  std::vector<std::shared_ptr<File>> data_files_;
  std::unique_ptr<const Contents> contents_;
  Source source_ = Source::kStorage;
};

}  // namespace stoker::checkpoint
