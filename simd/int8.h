// 8-bit moments: a code for each element, and a scale byte for each block of kBlockElements.
//
// A code is a small float: three bits of mantissa under four of exponent and a sign (exp_avg), or
// under five of exponent (second moments). It stands for the bf16 value with that mantissa and the
// scale added to that exponent. So a new scale moves no value that stays in range, where any other
// kind of scale would round every element again at every step. An exponent of 0 is zero.
#pragma once

#include <algorithm>
#include <span>

#include "simd/kernels.h"

namespace offstep::simd {

enum class Moment { first, second };

inline constexpr int kLeastCode = 8;  // of those that are not zero
// The update keeps second moments at or above this code. The least first moment over its root is
// then no more than the block's largest first moment over the root of its largest second one.
inline constexpr int kFloorCode = 32;
inline constexpr int kNotFiniteScale = 255;  // every element of the block is NaN

// An array of n elements is their n codes, and then their scales.
constexpr std::int64_t int8_bytes(std::int64_t element_count) {
  return element_count + (element_count + kBlockElements - 1) / kBlockElements;
}

// The functions below take bf16 bits that have been rounded, and ignore the lowest four.
// A negative second moment counts as not finite.
constexpr int magnitude_of(Moment moment, std::uint16_t bits) {
  return moment == Moment::first ? bits & 0x7FFF : bits;
}

constexpr int scale_for(Moment moment, int largest_magnitude) {
  const int exponent = largest_magnitude >> 7;
  if (exponent >= 255) return kNotFiniteScale;
  return std::max(0, exponent - (moment == Moment::first ? 15 : 31));
}

// A second moment's code is raised to `threshold`, since zero would blow the update up. A first
// moment that is too small for its block becomes the least code if its own would have been above
// `threshold`, and else zero.
constexpr std::uint8_t code_for(Moment moment, std::uint16_t bits, int scale, int threshold) {
  const int unscaled = magnitude_of(moment, bits) >> 4;
  const int code = unscaled - 8 * scale;
  if (scale == kNotFiniteScale) return 0;
  if (moment == Moment::second) return std::max(code, std::min(unscaled, threshold));
  return (bits >> 8 & 0x80) | (code > threshold ? std::max(code, kLeastCode) : 0);
}

// Exact, to bf16. `codes` and `scales` start at the same block; `skipped` elements of it are not
// in `codes`.
void decode_int8(Moment moment, const std::byte* codes, const std::byte* scales,
                 std::int64_t skipped, std::span<std::uint16_t> values);

// From bf16, to the nearest, starting at a block. Decoded values come back unchanged.
void encode_int8(Moment moment, std::span<const std::uint16_t> values, std::byte* codes,
                 std::byte* scales);

}  // namespace offstep::simd
