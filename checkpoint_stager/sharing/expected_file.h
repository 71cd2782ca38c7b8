#pragma once

#include <deque>
#include <span>
#include <vector>

#include "services/contracts/checkpoint/manifest.h"

namespace stoker::checkpoint {

/// All that one data file of a split part must hold, as views of the slot, which must outlive it.
class ExpectedFile {
 public:
  /// Where a record lies in the file, and the CRC-32 of all of it, framing included.
  struct Entry {
    Record record;
    uint32_t crc = 0;
  };

  /// Takes the records that `stored` puts in the file with that number.
  ExpectedFile(uint32_t number, std::span<const Item> items, const Layout& stored,
               const Layout& in_slot, ByteView slot);
  ExpectedFile(const ExpectedFile&) = delete;
  ExpectedFile& operator=(const ExpectedFile&) = delete;
  ~ExpectedFile() = default;

  /// Whether each record would have its stored length and place if this release wrote it there.
  [[nodiscard]] bool is_framed_alike() const { return is_framed_alike_; }
  /// The checksum that an index gives for the file.
  [[nodiscard]] uint32_t crc() const { return crc_; }
  /// The bytes that its records take.
  [[nodiscard]] Bytes used() const { return used_; }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// Reads the records from a file, and returns those that differ from the slot's in any byte.
  [[nodiscard]] Result<std::vector<Entry>> compare(File& file) const;

 private:
  /// What one entry has within one aligned window of the file.
  struct Segment {
    size_t entry = 0;
    uint64_t offset = 0;
    ByteView bytes;
  };

  void add(const Record& record, ByteView head, ByteView payload, ByteView tail);

  std::vector<Entry> entries_;
  std::vector<std::vector<Segment>> windows_;
  std::deque<Framing> framings_;  ///< For records that are aligned otherwise than in the slot.
  uint32_t crc_ = 0;
  Bytes used_;
  bool is_framed_alike_ = true;
};

}  // namespace stoker::checkpoint
