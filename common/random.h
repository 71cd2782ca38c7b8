#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace stoker {

/// From the kernel's generator, so forked processes never repeat each other.
std::uint64_t random_u64();
/// `bytes` random bytes, as twice as many hexadecimal digits.
std::string random_hex(std::size_t bytes);

}  // namespace stoker
