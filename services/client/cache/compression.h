#pragma once

#include <string>
#include <string_view>

#include "common/bytes.h"

namespace stoker::cache {

/// A codec byte, the size, and the bytes: under zstd if that saves an eighth, else as they are.
std::string compress(std::string_view bytes);

/// The original bytes, as a view of `compressed` or of `scratch`. `Corrupt` if they cannot be
/// decoded or are more than `limit`.
Result<std::string_view> decompress(std::string_view compressed, Bytes limit, std::string& scratch);

}  // namespace stoker::cache
