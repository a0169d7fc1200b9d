// The memory traffic of an update, with none of its arithmetic.
#if defined(OFFSTEP_SIMD_ROOF_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_ROOF_INL_H
#undef OFFSTEP_SIMD_ROOF_INL_H
#else
#define OFFSTEP_SIMD_ROOF_INL_H
#endif

#include "simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// Reads kLineElements values of an array, and writes them back.
template <std::int64_t kElementBytes>
HWY_INLINE void rewrite_line(std::byte* array, std::int64_t line, WordVec zero,
                             std::int64_t ahead) {
  prefetch_ahead<kElementBytes>(array, line, ahead);
  std::byte* start = array + line * kElementBytes;
  for (std::int64_t byte = 0; byte < kLineElements * kElementBytes; byte += 4 * kLanes) {
    store_words(hn::Xor(load_words(start + byte), zero), start + byte);
  }
}

template <std::int64_t kWeightBytes, std::int64_t kMomentBytes>
void roof_as(const UpdateSpans spans, std::int64_t ahead) {
  const volatile std::uint32_t hidden = 0;  // or the compiler would drop the loads and the stores
  const WordVec mask = word(hidden);
  for (std::int64_t line = 0; line + kLineElements <= spans.element_count; line += kLineElements) {
    WordVec zero = word(0);
    prefetch_ahead<kWeightBytes>(spans.gradient, line, ahead);
    for (std::int64_t byte = 0; byte < kLineElements * kWeightBytes; byte += 64) {
      zero = hn::Or(zero, hn::And(load_words(spans.gradient + line * kWeightBytes + byte), mask));
    }
    if constexpr (kMomentBytes == 1) {  // each has a cache line for every two rounds
      const bool is_second = line % kRowElements != 0;
      if (line / kRowElements == spans.element_count / kRowElements) break;
      rewrite_line<2>(is_second ? spans.exp_avg_sq : spans.exp_avg,
                      line / kRowElements * kLineElements, zero, ahead);
    } else {
      rewrite_line<kMomentBytes>(spans.exp_avg, line, zero, ahead);
      rewrite_line<kMomentBytes>(spans.exp_avg_sq, line, zero, ahead);
    }
    rewrite_line<kWeightBytes>(spans.weights, line, zero, ahead);
    if (spans.master != nullptr) rewrite_line<2>(spans.master, line, zero, ahead);
    if (spans.ema != nullptr) rewrite_line<4>(spans.ema, line, zero, ahead);
  }
}

inline void roof_blocks(const UpdateSpans& spans, std::int64_t ahead) {
  const bool wide = spans.weight_format == WeightFormat::fp32;
  switch (spans.moment_format) {
    case Format::int8: return wide ? roof_as<4, 1>(spans, ahead) : roof_as<2, 1>(spans, ahead);
    case Format::fp32: return wide ? roof_as<4, 4>(spans, ahead) : roof_as<2, 4>(spans, ahead);
    default: return wide ? roof_as<4, 2>(spans, ahead) : roof_as<2, 2>(spans, ahead);
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
