#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/bytes.h"

namespace stoker::cache {

/// The values are part of the stored format. On machine code, LZ4 decodes nearly three times as
/// fast as zstd, and its output is 40% larger.
enum class Codec : std::uint8_t { kZstd = 1, kLz4 = 2 };

/// Returns a codec byte, the original size and the compressed bytes. If compression would save less
/// than an eighth, the bytes are kept as they are.
std::string compress(std::string_view bytes, Codec codec = Codec::kZstd);

/// Reverses `compress`. The result points into `compressed` or `scratch`, so both must outlive it.
/// `Corrupt` if the data cannot be decoded, or if the original is larger than `limit`.
Result<std::string_view> decompress(std::string_view compressed, Bytes limit, std::string& scratch);

}  // namespace stoker::cache
