#include "simd/int8.h"

namespace offstep::simd {
namespace {

std::uint16_t value_of(Moment moment, int code, int scale) {
  const int sign = moment == Moment::first ? code & 0x80 : 0;
  const int magnitude = code ^ sign;
  if (scale == kNotFiniteScale) return 0x7FC0;
  const int bits = magnitude < kLeastCode ? 0 : std::min((magnitude + 8 * scale) << 4, 0x7F80);
  return sign << 8 | bits;
}

// To even. A denormal is zero, as in the update, and nothing finite becomes infinite.
std::uint16_t rounded(std::uint16_t bits) {
  const int magnitude = bits & 0x7FFF;
  if (magnitude >= 0x7F80) return bits;
  if (magnitude < 0x80) return 0;
  return (bits & 0x8000) | std::min((magnitude + 7 + (magnitude >> 4 & 1)) & ~15, 0x7F70);
}

}  // namespace

void decode_int8(Moment moment, const std::byte* codes, const std::byte* scales,
                 std::int64_t skipped, std::span<std::uint16_t> values) {
  for (std::int64_t at = 0, end = 0; at < std::ssize(values); ++scales) {
    end = std::min(end + kBlockElements - (at == 0 ? skipped : 0), std::ssize(values));
    const int scale = std::to_integer<int>(*scales);
    for (; at < end; ++at) values[at] = value_of(moment, std::to_integer<int>(codes[at]), scale);
  }
}

void encode_int8(Moment moment, std::span<const std::uint16_t> values, std::byte* codes,
                 std::byte* scales) {
  std::array<std::uint16_t, kBlockElements> bits{};
  for (std::int64_t first = 0; first < std::ssize(values); first += kBlockElements) {
    const std::int64_t count = std::min(kBlockElements, std::ssize(values) - first);
    int largest = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      bits[i] = rounded(values[first + i]);
      largest = std::max(largest, magnitude_of(moment, bits[i]));
    }
    const int scale = scale_for(moment, largest);
    *scales++ = static_cast<std::byte>(scale);
    // Code 0 would be half of the least code.
    const int threshold = moment == Moment::first ? 0 : kLeastCode;
    for (std::int64_t i = 0; i < count; ++i)
      codes[first + i] = std::byte{code_for(moment, bits[i], scale, threshold)};
  }
}

}  // namespace offstep::simd
