// The fused AdamW update, written once for every storage format.
#if defined(OFFSTEP_SIMD_ADAMW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_ADAMW_INL_H
#undef OFFSTEP_SIMD_ADAMW_INL_H
#else
#define OFFSTEP_SIMD_ADAMW_INL_H
#endif

#include <array>
#include <type_traits>

#include "simd/average-inl.h"
#include "simd/moments-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

HWY_INLINE Pair squared(Pair x) {
  return {hn::Mul(x.even, x.even), hn::Mul(x.odd, x.odd)};
}

HWY_INLINE FloatVec new_weight(const StepScalars& s, FloatVec w, FloatVec m, FloatVec root_v) {
  const FloatVec change = hn::Div(hn::Mul(splat(s.step_size), m), hn::Add(root_v, splat(s.eps)));
  return hn::Sub(hn::Mul(splat(s.decay), w), change);
}

// Unlike Max, this treats a NaN alike on every target.
HWY_INLINE FloatVec larger(FloatVec peak, FloatVec v) {
  return hn::IfThenElse(hn::Gt(peak, v), peak, v);
}

// What is rare (amsgrad, L2 decay, extreme int8 scales) is compiled only into the general version,
// since even a branch that is never taken slows these loops.
template <bool kGeneral, class Weights, class Gradient, class Moments, bool kAverages = false>
HWY_NOINLINE void update(const StepScalars s, const Weights weights, const UpdateSpans spans,
                         const NoiseSource source) {
  using First = typename Moments::template Block<Moment::first, kGeneral>;
  using Second = typename Moments::template Block<Moment::second, kGeneral>;
  const auto gradient = read_only<Gradient>(spans.gradient);
  const bool has_l2 = kGeneral && s.l2 != 0;
  const bool amsgrad = kGeneral && spans.max_exp_avg_sq != nullptr;
  const MomentSpan peaks = amsgrad ? MomentSpan{spans.max_exp_avg_sq, spans.scales[2]}
                                   : MomentSpan{spans.exp_avg_sq, spans.scales[1]};

  // A block takes two loops, with these in the L1 cache between them. As one loop, the chain from
  // the gradient through the root and the division is too long for the CPU to overlap its rounds.
  alignas(64) std::array<std::byte, 4 * kBlockElements> m_bytes;
  alignas(64) std::array<std::byte, 4 * kBlockElements> root_bytes;
  const UnpairedFp32 new_m{{m_bytes.data()}};
  const UnpairedFp32 root_v{{root_bytes.data()}};
  std::array<Unscaled, 3> unscaled;

  for (std::int64_t block = 0; block < spans.element_count; block += kBlockElements) {
    const BlockNoise noise(source, block);
    First exp_avg({spans.exp_avg, spans.scales[0]}, block, s.beta1, unscaled[0]);
    Second exp_avg_sq({spans.exp_avg_sq, spans.scales[1]}, block, s.beta2, unscaled[1]);
    Second max_exp_avg_sq(peaks, block, 1, unscaled[2]);

    for (std::int64_t line = 0; line < kBlockElements; line += kLineElements) {
      gradient.prefetch(block + line);
      exp_avg_sq.prefetch(line);
      if constexpr (kAverages) hwy::Prefetch(spans.ema + 4 * (block + line) + kPrefetchBytes);
      if (amsgrad) max_exp_avg_sq.prefetch(line);
      for (std::int64_t pair = 0; pair < kLineElements; pair += kPairElements) {
        const std::int64_t at = line + pair;
        Pair g = gradient.load(block + at);
        if (has_l2) {
          g = plus(times(splat(s.l2_scale), g), times(splat(s.l2), weights.load(block + at)));
        }
        const Pair m = exp_avg.decayed_plus(at, times(splat(s.gain1), g));
        Pair v = exp_avg_sq.decayed_plus(at, squared(times(splat(s.root_gain2), g)));
        const MomentNoise dither = noise.moments(at);
        exp_avg.store(at, m, dither);
        exp_avg_sq.store(at, v, dither);
        if (amsgrad) {
          const Pair peak = max_exp_avg_sq.decayed(at);
          v = {larger(peak.even, v.even), larger(peak.odd, v.odd)};
          // The same noise keeps the stored peak at or above the stored moment.
          max_exp_avg_sq.store(at, v, dither);
        }
        new_m.store(at, m);
        root_v.store(at, {hn::Sqrt(v.even), hn::Sqrt(v.odd)});
      }
    }

    exp_avg.settle(noise);
    exp_avg_sq.settle(noise);
    if (amsgrad) max_exp_avg_sq.settle(noise);

    for (std::int64_t row = 0; row < kBlockElements; row += kRowElements) {
      for (std::int64_t line = 0; line < kRowElements; line += kLineElements) {
        weights.prefetch(block + row + line);
        exp_avg.prefetch(row + line);  // here, so that both loops keep the memory busy
        if constexpr (kAverages)
          hwy::Prefetch(spans.ema + 4 * (block + row + line) + kPrefetchBytes + 64);
        for (std::int64_t pair = 0; pair < kLineElements; pair += kPairElements) {
          const std::int64_t at = row + line + pair;
          const Pair m = new_m.load(at);
          const Pair root = root_v.load(at);
          Pair w = weights.load(block + at);
          w = {new_weight(s, w.even, m.even, root.even), new_weight(s, w.odd, m.odd, root.odd)};
          weights.store(block + at, w, noise.value(at));
          if constexpr (kAverages)
            move_pair(Fp32{spans.ema}, block + at, weights.load(block + at), spans.ema_gain);
        }
      }
      // Here, it runs while the divisions do.
      exp_avg.flush(row);
      exp_avg_sq.flush(row);
      if (amsgrad) max_exp_avg_sq.flush(row);
    }
  }
}

template <class Gradient, class Moments, class Weights>
void update_as(const StepScalars& s, Weights weights, const UpdateSpans& spans, NoiseSource noise) {
  // Arithmetic limits the narrowest formats, and hides the average's traffic if they share a loop.
  constexpr bool kFusesAverage = std::is_same_v<Weights, Bf16<Inputs::all_bf16>>;
  if (spans.max_exp_avg_sq != nullptr || s.l2 != 0 || has_extreme_scales(spans, s)) {
    update<true, Weights, Gradient, Moments>(s, weights, spans, noise);
  } else if (kFusesAverage && spans.ema != nullptr) {
    return update<false, Weights, Gradient, Moments, kFusesAverage>(s, weights, spans, noise);
  } else {
    update<false, Weights, Gradient, Moments>(s, weights, spans, noise);
  }
  if (spans.ema != nullptr) average_blocks(spans, spans.ema_gain);
}

inline void adamw_blocks(const StepScalars& s, const UpdateSpans& spans, NoiseSource noise) {
  using Pure = Bf16<Inputs::all_bf16>;
  using Mixed = Bf16<Inputs::mixed>;
  const bool wide_moments = spans.moment_format == Format::fp32;
  const bool int8_moments = spans.moment_format == Format::int8;
  const bool wide_gradient = spans.gradient_format == Format::fp32;

  switch (spans.weight_format) {
    case WeightFormat::bf16:
      if (wide_moments) return update_as<Mixed, Plain<Fp32>>(s, Mixed{spans.weights}, spans, noise);
      return int8_moments ? update_as<Pure, Int8>(s, Pure{spans.weights}, spans, noise)
                          : update_as<Pure, Plain<Pure>>(s, Pure{spans.weights}, spans, noise);
    case WeightFormat::bf16_split: {
      const SplitBf16 weights{{spans.weights, spans.master}};
      if (wide_gradient) {
        if (int8_moments) return update_as<Fp32, Int8>(s, weights, spans, noise);
        return wide_moments ? update_as<Fp32, Plain<Fp32>>(s, weights, spans, noise)
                            : update_as<Fp32, Plain<Mixed>>(s, weights, spans, noise);
      }
      if (int8_moments) return update_as<Pure, Int8>(s, weights, spans, noise);
      return wide_moments ? update_as<Pure, Plain<Fp32>>(s, weights, spans, noise)
                          : update_as<Pure, Plain<Pure>>(s, weights, spans, noise);
    }
    case WeightFormat::fp16_split: {
      const SplitFp16 weights{{spans.weights, spans.master}};
      using Moments = Plain<UnpairedFp32>;
      return wide_gradient ? update_as<UnpairedFp32, Moments>(s, weights, spans, noise)
                           : update_as<UnpairedFp16, Moments>(s, weights, spans, noise);
    }
    case WeightFormat::fp32:
      if (int8_moments) return update_as<Fp32, Int8>(s, Fp32{spans.weights}, spans, noise);
      return wide_moments ? update_as<UnpairedFp32, Plain<UnpairedFp32>>(
                                s, UnpairedFp32{{spans.weights}}, spans, noise)
                          : update_as<Fp32, Plain<Mixed>>(s, Fp32{spans.weights}, spans, noise);
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
