#pragma once

#include <array>

#include "lib/plan/types.h"

namespace offstep {

enum Array : std::size_t { kWeights, kGradient, kMaster, kEma, kExpAvg, kExpAvgSq, kMaxExpAvgSq };
inline constexpr std::size_t kArrayCount = 7;
template <class T>
using PerArray = std::array<T, kArrayCount>;

// What fills an array before its tensor's first step.
constexpr std::byte fresh_byte(Array array) {
  return array == kEma ? simd::kUnstartedEma : std::byte{0};
}

// Which arrays a tensor keeps on the host, and in what formats.
struct Precision {
  bool streamed;  // copied to the host and back, and not updated in the caller's memory
  simd::WeightFormat weights;
  Format gradient;  // of the array in kGradient
  Format moments;
  PerArray<std::int64_t> element_bytes;  // 0 for an array that is not kept
  float ema_gain = 0;

  // Whether the array's elements are followed by the scales of their blocks.
  bool has_scales(std::size_t array) const;
  std::int64_t array_bytes(std::size_t array, std::int64_t element_count) const;
  std::int64_t bytes_for(std::int64_t element_count) const;
};

// Below this, a tensor's arrays lie end to end with its neighbours', and its gradient is kept.
inline constexpr std::int64_t kSmallElements = std::int64_t{1} << 14;

Precision choose_precision(const TensorSpec& tensor, const Options& options);

}  // namespace offstep
