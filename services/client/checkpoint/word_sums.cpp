#include "services/client/checkpoint/word_sums.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <mutex>

#include "common/parallel.h"

namespace stoker::checkpoint {
namespace {

constexpr size_t kRowsInBand = 512;

/// The rows that one thread sums at a time.
struct Band {
  const std::byte* start;
  std::span<uint64_t> row_sums;
  std::span<uint64_t> column_sums;  ///< The whole run's, which its other bands add to as well.
};

void sum_band(const Band& band, std::span<uint64_t> column_sums) {
  const std::byte* next = band.start;
  for (uint64_t& row_sum : band.row_sums) {
    uint64_t sum = 0;
    for (uint64_t& column_sum : column_sums) {
      uint64_t word = 0;
      std::memcpy(&word, next, sizeof word);
      next += sizeof word;
      sum += word;
      column_sum += word;
    }
    row_sum = sum;
  }
}

}  // namespace

std::vector<std::vector<uint64_t>> sum_words(std::span<const std::span<const std::byte>> runs,
                                             size_t row_words) {
  const size_t row_size = row_words * sizeof(uint64_t);
  std::vector<std::vector<uint64_t>> sums(runs.size());
  std::vector<Band> bands;
  uint64_t total = 0;
  for (size_t i = 0; i < runs.size(); ++i) {
    const size_t rows = row_size == 0 ? 0 : runs[i].size() / row_size;
    sums[i].resize(rows == 0 ? 0 : rows + row_words);
    const std::span<uint64_t> all = sums[i];
    for (size_t row = 0; row < rows; row += kRowsInBand) {
      bands.push_back({runs[i].data() + (row * row_size),
                       all.subspan(row, std::min(kRowsInBand, rows - row)), all.subspan(rows)});
    }
    total += runs[i].size();
  }
  const unsigned threads = threads_for(total);
  std::vector<std::vector<uint64_t>> scratch(threads, std::vector<uint64_t>(row_words));
  std::mutex mutex;
  // No task allocates, so none can fail.
  (void)run_parallel(bands.size(), threads, [&](size_t index, unsigned thread) {
    const Band& band = bands[index];
    std::ranges::fill(scratch[thread], 0);
    sum_band(band, scratch[thread]);
    const std::scoped_lock lock(mutex);
    std::ranges::transform(band.column_sums, scratch[thread], band.column_sums.begin(),
                           std::plus());
    return Status();
  });
  return sums;
}

}  // namespace stoker::checkpoint
