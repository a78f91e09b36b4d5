#include "core/base/checksum.h"

#include <sys/auxv.h>

#include <array>
#include <cstring>

namespace pf {
namespace {

// A remainder is a polynomial over GF(2) whose highest bit is the coefficient of x^0.
constexpr uint32_t times_x(uint32_t p) { return (p >> 1) ^ (p & 1 ? 0x82F63B78 : 0); }

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= b & -(a >> 31);
  return product;
}

constexpr uint32_t power_of_x(size_t exponent) {
  uint32_t power = 1u << 31;
  for (uint32_t square = 1u << 30; exponent != 0; exponent /= 2) {
    if (exponent % 2) power = multiply(power, square);
    square = multiply(square, square);
  }
  return power;
}

constexpr auto kByteTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) table[byte] = multiply(power_of_x(8), byte);
  return table;
}();

// Assembly needs no compiler flag, so the rest of the file runs on any processor.
#if defined(__x86_64__)
bool has_instruction() { return __builtin_cpu_supports("sse4.2"); }
void add_word(uint64_t& crc, uint64_t word) { asm("crc32q %1, %0" : "+r"(crc) : "rm"(word)); }
#elif defined(__aarch64__)
bool has_instruction() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
void add_word(uint64_t& crc, uint64_t word) {
  asm(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
}
#else
bool has_instruction() { return false; }
void add_word(uint64_t&, uint64_t) {}
#endif

// The instruction takes three cycles, and others can start meanwhile. So each block is cut into
// stripes that advance together, and whose remainders are then joined.
template <int kStripes, size_t kStripeBytes>
void add_blocks(uint32_t& crc, const uint8_t*& data, size_t& size) {
  constexpr uint32_t kPastStripe = power_of_x(8 * kStripeBytes);
  constexpr size_t kBlock = kStripes * kStripeBytes;
  for (; size >= kBlock; data += kBlock, size -= kBlock) {
    uint64_t parts[kStripes] = {crc};
    for (size_t at = 0; at < kStripeBytes; at += 8) {
#pragma GCC unroll 8
      for (int stripe = 0; stripe < kStripes; ++stripe) {
        uint64_t word;
        std::memcpy(&word, data + stripe * kStripeBytes + at, 8);
        add_word(parts[stripe], word);
      }
    }
    crc = parts[0];
    for (int stripe = 1; stripe < kStripes; ++stripe)
      crc = multiply(kPastStripe, crc) ^ parts[stripe];
  }
}

}  // namespace

uint32_t crc32c(uint32_t crc, const void* data, size_t size) {
  const uint8_t* bytes = static_cast<const uint8_t*>(data);
  crc = ~crc;
  if (has_instruction()) {
    add_blocks<8, 32768>(crc, bytes, size);
    add_blocks<4, 4096>(crc, bytes, size);
    add_blocks<1, 8>(crc, bytes, size);
  }
  for (; size > 0; --size) crc = (crc >> 8) ^ kByteTable[(crc ^ *bytes++) & 255];
  return ~crc;
}

}  // namespace pf
