#include "common/random.h"

#include <sodium/randombytes.h>

#include <vector>

#include "common/digest.h"

namespace stoker {

std::uint64_t random_u64() {
  std::uint64_t number = 0;
  randombytes_buf(&number, sizeof number);
  return number;
}

std::string random_hex(std::size_t bytes) {
  std::vector<std::byte> noise(bytes);
  randombytes_buf(noise.data(), noise.size());
  return to_hex(noise);
}

}  // namespace stoker
