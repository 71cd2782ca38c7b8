#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/bytes.h"

namespace stoker::cache {

/// On machine code, LZ4 decodes nearly three times as fast as zstd and takes two fifths more room.
enum class Codec : std::uint8_t { kZstd = 1, kLz4 = 2 };

/// A codec byte, the size, and the bytes: under `codec` if that saves an eighth, else as they are.
std::string compress(std::string_view bytes, Codec codec = Codec::kZstd);

/// The original bytes, as a view of `compressed` or of `scratch`. `Corrupt` if they cannot be
/// decoded or are more than `limit`.
Result<std::string_view> decompress(std::string_view compressed, Bytes limit, std::string& scratch);

}  // namespace stoker::cache
