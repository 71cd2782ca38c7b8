#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace stoker::checkpoint {

/// Returns the CRC-32 that zip and gzip use. `previous` is the CRC of the bytes before these.
uint32_t crc32(std::span<const std::byte> bytes, uint32_t previous = 0);
uint32_t crc32(std::string_view text, uint32_t previous = 0);

/// Returns the CRC-32 of two runs of bytes, one after the other, given the CRC of each. This lets
/// several threads checksum one record.
uint32_t crc32_join(uint32_t first, uint32_t second, uint64_t second_size);

}  // namespace stoker::checkpoint
