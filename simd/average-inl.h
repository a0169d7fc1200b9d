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
template <class Average>
HWY_INLINE void move_pair(const Average average, std::int64_t at, Pair to, float gain) {
  const auto moved = [&](FloatVec old, FloatVec w) HWY_ATTR {
    const FloatVec gap = hn::IfThenZeroElse(hn::Eq(w, old), hn::Sub(w, old));  // for infinities
    return hn::Add(old, hn::Mul(splat(gain), gap));
  };
  const Pair old = average.load(at);
  average.store(at, {moved(old.even, to.even), moved(old.odd, to.odd)}, {word(0), word(0)});
}

template <class Average, class Weights>
void move_towards(const UpdateSpans spans, const float gain) {
  const Average average{{spans.ema}};
  const auto weights = read_only<Weights>(spans.weights);
  for (std::int64_t line = 0; line < spans.element_count; line += kLineElements) {
    average.prefetch(line);
    for (std::int64_t at = line; at < line + kLineElements; at += kPairElements)
      move_pair(average, at, weights.load(at), gain);
  }
}

inline void average_blocks(const UpdateSpans& spans, float gain) {
  switch (spans.weight_format) {
    case WeightFormat::fp32: return move_towards<UnpairedFp32, UnpairedFp32>(spans, gain);
    case WeightFormat::fp16_split: return move_towards<UnpairedFp32, UnpairedFp16>(spans, gain);
    default: return move_towards<Fp32, Bf16<Inputs::all_bf16>>(spans, gain);
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
