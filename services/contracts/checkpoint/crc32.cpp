#include "services/contracts/checkpoint/crc32.h"

#include <isa-l/crc.h>

#include "common/vector_registers.h"

namespace stoker::checkpoint {
namespace {

// Polynomials over GF(2) are held reflected, as the CRC holds them: the top bit is x^0.
constexpr uint32_t kOne = 0x80000000;
constexpr uint32_t kModulus = 0xedb88320;

uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1U) {
    product ^= (a & kOne) != 0 ? b : 0;
    b = (b >> 1U) ^ ((b & 1U) != 0 ? kModulus : 0);
  }
  return product;
}

}  // namespace

uint32_t crc32(std::span<const std::byte> bytes, uint32_t previous) {
  const uint32_t crc =
      crc32_gzip_refl(previous, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  clear_upper_vector_registers();
  return crc;
}

uint32_t crc32(std::string_view text, uint32_t previous) {
  return crc32(std::as_bytes(std::span(text)), previous);
}

uint32_t crc32_join(uint32_t first, uint32_t second, uint64_t second_size) {
  // Appending a byte multiplies what came before by x^8.
  for (uint32_t power = kOne >> 8U; second_size != 0 && first != 0; second_size >>= 1U) {
    if ((second_size & 1U) != 0) {
      first = multiply(first, power);
    }
    power = multiply(power, power);
  }
  return first ^ second;
}

}  // namespace stoker::checkpoint
