#include "checkpoint_stager/sharing/expected_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <set>

#include "common/parallel.h"
#include "services/contracts/checkpoint/crc32.h"
#include "services/contracts/checkpoint/read_retry.h"

namespace stoker::checkpoint {
namespace {

constexpr uint64_t kComparedAtOnce = mebibytes(2).count;  // One huge page.
constexpr unsigned kComparingThreads = 8;

struct alignas(kComparedAtOnce) WindowBuffer {
  std::array<std::byte, kComparedAtOnce> bytes;
};

}  // namespace

ExpectedFile::ExpectedFile(uint32_t number, std::span<const Item> items, const Layout& stored,
                           const Layout& in_slot, ByteView slot) {
  std::vector<size_t> own;
  for (size_t i = 0; i < items.size(); ++i) {
    if (!items[i].alias_of && stored.records[i].file == number) {
      own.push_back(i);
    }
  }
  std::ranges::stable_sort(own, {}, [&](size_t item) { return stored.records[item].offset; });
  for (const size_t item : own) {
    const Record& record = stored.records[item];
    const Record& source = in_slot.records[item];
    const ByteView whole = slot.subspan(source.offset, source.length);
    ByteView head = whole.first(source.payload.offset - source.offset);
    const ByteView payload = whole.subspan(head.size(), source.payload.size);
    ByteView tail = whole.subspan(head.size() + payload.size());
    // A record's padding depends on where it starts, and the state may have grown since.
    if ((record.offset - source.offset) % ZipWriter::kPayloadAlignment != 0) {
      framings_.push_back(frame_tensor(items[item], record.offset, record.payload.crc));
      head = bytes_of(framings_.back().head);
      tail = bytes_of(framings_.back().tail);
    }
    add(record, head, payload, tail);
  }
  if (number == 0) {
    const Payload& structure = stored.structure;
    add({structure.offset, structure.size, structure}, {},
        slot.subspan(in_slot.structure.offset, structure.size), {});
  }
}

void ExpectedFile::add(const Record& record, ByteView head, ByteView payload, ByteView tail) {
  const bool overlaps =
      !entries_.empty() && record.length != 0 &&
      entries_.back().record.offset + entries_.back().record.length > record.offset;
  if (overlaps || record.offset + head.size() != record.payload.offset ||
      record.length != head.size() + payload.size() + tail.size()) {
    is_framed_alike_ = false;
    return;
  }
  uint64_t offset = record.offset;
  for (ByteView bytes : {head, payload, tail}) {
    while (!bytes.empty()) {
      const uint64_t size = std::min(bytes.size(), kComparedAtOnce - (offset % kComparedAtOnce));
      if (windows_.empty() ||
          windows_.back().back().offset / kComparedAtOnce != offset / kComparedAtOnce) {
        windows_.emplace_back();
      }
      windows_.back().push_back({entries_.size(), offset, bytes.first(size)});
      bytes = bytes.subspan(size);
      offset += size;
    }
  }
  const uint32_t crc = crc32(tail, crc32_join(crc32(head), record.payload.crc, payload.size()));
  entries_.push_back({record, crc});
  crc_ = crc32_join(crc_, crc, record.length);
  used_ += Bytes{record.length};
}

Result<std::vector<ExpectedFile::Entry>> ExpectedFile::compare(File& file) const {
  std::array<std::unique_ptr<WindowBuffer>, kComparingThreads> buffers;
  std::array<std::set<size_t>, kComparingThreads> differing;
  const auto compare_window = [&](size_t index, unsigned thread) -> Status {
    std::unique_ptr<WindowBuffer>& buffer = buffers.at(thread);
    if (!buffer) {
      buffer = std::make_unique_for_overwrite<WindowBuffer>();
      ::madvise(buffer.get(), sizeof(WindowBuffer), MADV_HUGEPAGE);
    }
    const std::vector<Segment>& window = windows_[index];
    const uint64_t first = window.front().offset / kDirectAlignment * kDirectAlignment;
    const uint64_t size = window.back().offset + window.back().bytes.size() - first;
    const auto into = std::span(buffer->bytes).first(size + (-size % kDirectAlignment));
    STOKER_ASSIGN(const size_t count, with_retries([&] { return file.read_at(first, into); }));
    for (const auto& [entry, offset, bytes] : window) {
      if (offset + bytes.size() > first + count ||
          std::memcmp(into.data() + (offset - first), bytes.data(), bytes.size()) != 0) {
        differing.at(thread).insert(entry);
      }
    }
    return {};
  };
  STOKER_TRY(run_parallel(windows_.size(), kComparingThreads, compare_window));
  std::vector<Entry> found;
  for (const std::set<size_t>& entries : differing) {
    for (const size_t entry : entries) {
      found.push_back(entries_[entry]);
    }
  }
  return found;
}

}  // namespace stoker::checkpoint
