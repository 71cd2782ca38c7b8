#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace stoker::checkpoint {

/// The CRC-32 of zip and gzip, continued from `previous`.
uint32_t crc32(std::span<const std::byte> bytes, uint32_t previous = 0);
uint32_t crc32(std::string_view text, uint32_t previous = 0);

/// The CRC-32 of two runs of bytes joined, from that of each, so that threads can share a record.
uint32_t crc32_join(uint32_t first, uint32_t second, uint64_t second_size);

}  // namespace stoker::checkpoint
