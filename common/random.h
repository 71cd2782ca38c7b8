#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace stoker {

/// Returns a number from the kernel's generator, so that forked processes never repeat each other.
std::uint64_t random_u64();
/// Returns `bytes` random bytes, written as twice as many hexadecimal digits.
std::string random_hex(std::size_t bytes);

}  // namespace stoker
