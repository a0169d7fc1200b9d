// The exponential moving average of the weights.
#if defined(OFFSTEP_SIMD_AVERAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_AVERAGE_INL_H
#undef OFFSTEP_SIMD_AVERAGE_INL_H
#else
#define OFFSTEP_SIMD_AVERAGE_INL_H
#endif

#include "simd/fp16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// A decay near 1 has few digits left in fp32, so this takes 1 - decay.
template <class Weights>
HWY_INLINE void move_towards(const UpdateSpans& spans, std::int64_t first, std::int64_t count,
                             float gain) {
  const UnpairedFp32 average{{spans.ema}};
  const auto weights = read_only<Weights>(spans.weights);
  const auto moved = [&](FloatVec old, FloatVec w) OFFSTEP_INLINE {
    const FloatVec gap = hn::IfThenZeroElse(hn::Eq(w, old), hn::Sub(w, old));  // for infinities
    return hn::Add(old, hn::Mul(splat(gain), gap));
  };
  for (std::int64_t at = first; at < first + count; at += kPairElements) {
    const Pair old = average.load(at);
    const Pair w = weights.load(at);
    average.store(at, {moved(old.even, w.even), moved(old.odd, w.odd)});
  }
}

// Moves the average of `count` elements towards their weights, as those are stored.
HWY_INLINE void move_average(const UpdateSpans& spans, std::int64_t first, std::int64_t count,
                             float gain) {
  switch (spans.weight_format) {
    case WeightFormat::fp32: return move_towards<UnpairedFp32>(spans, first, count, gain);
    case WeightFormat::fp16_split: return move_towards<UnpairedFp16>(spans, first, count, gain);
    default: return move_towards<UnpairedBf16>(spans, first, count, gain);
  }
}

inline void average_blocks(const UpdateSpans& spans, float gain) {
  move_average(spans, 0, spans.element_count, gain);
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
