// The fused AdamW update, written once for every storage format.
#if defined(OFFSTEP_SIMD_ADAMW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_ADAMW_INL_H
#undef OFFSTEP_SIMD_ADAMW_INL_H
#else
#define OFFSTEP_SIMD_ADAMW_INL_H
#endif

#include <array>

#include "simd/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

HWY_INLINE FloatVec first_moment(const StepScalars& s, FloatVec m, FloatVec g) {
  return hn::Add(hn::Mul(splat(s.beta1), m), hn::Mul(splat(s.gain1), g));
}

HWY_INLINE FloatVec second_moment(const StepScalars& s, FloatVec v, FloatVec g) {
  const FloatVec scaled = hn::Mul(splat(s.root_gain2), g);
  return hn::Add(hn::Mul(splat(s.beta2), v), hn::Mul(scaled, scaled));
}

HWY_INLINE FloatVec with_l2(const StepScalars& s, FloatVec g, FloatVec w) {
  return hn::Add(hn::Mul(splat(s.l2_scale), g), hn::Mul(splat(s.l2), w));
}

HWY_INLINE FloatVec new_weight(const StepScalars& s, FloatVec w, FloatVec m, FloatVec root_v) {
  const FloatVec change = hn::Div(hn::Mul(splat(s.step_size), m), hn::Add(root_v, splat(s.eps)));
  return hn::Sub(hn::Mul(splat(s.decay), w), change);
}

// Unlike Max, this treats a NaN alike on every target.
HWY_INLINE FloatVec larger(FloatVec peak, FloatVec v) {
  return hn::IfThenElse(hn::Gt(peak, v), peak, v);
}

template <bool kAmsgrad, class Weights, class Gradient, class Moment>
HWY_NOINLINE void update(const StepScalars s, const Weights weights, const UpdateSpans spans,
                         const NoiseSource source) {
  const auto gradient = read_only<Gradient>(spans.gradient);
  const Moment exp_avg{spans.exp_avg};
  const Moment exp_avg_sq{spans.exp_avg_sq};
  const Moment max_exp_avg_sq{spans.max_exp_avg_sq};
  const bool has_l2 = s.l2 != 0;

  // A block takes two loops, with these in the L1 cache between them. As one loop, the chain from
  // the gradient through the root and the division is too long for the CPU to overlap its rounds.
  alignas(64) std::array<std::byte, 4 * kBlockElements> m_bytes;
  alignas(64) std::array<std::byte, 4 * kBlockElements> root_bytes;
  const UnpairedFp32 new_m{{m_bytes.data()}};
  const UnpairedFp32 root_v{{root_bytes.data()}};

  for (std::int64_t block = 0; block < spans.element_count; block += kBlockElements) {
    const BlockNoise noise(source, block);

    for (std::int64_t line = 0; line < kBlockElements; line += kLineElements) {
      gradient.prefetch(block + line);
      exp_avg_sq.prefetch(block + line);
      if constexpr (kAmsgrad) max_exp_avg_sq.prefetch(block + line);
      for (std::int64_t pair = 0; pair < kLineElements; pair += kPairElements) {
        const std::int64_t in_block = line + pair;
        const std::int64_t at = block + in_block;
        const Dither m_noise = noise.exp_avg(in_block);
        const Dither v_noise = noise.exp_avg_sq(in_block);
        Pair g = gradient.load(at);
        if (HWY_UNLIKELY(has_l2)) {
          const Pair w = weights.load(at);
          g = {with_l2(s, g.even, w.even), with_l2(s, g.odd, w.odd)};
        }
        Pair m = exp_avg.load(at);
        Pair v = exp_avg_sq.load(at);
        m = {first_moment(s, m.even, g.even), first_moment(s, m.odd, g.odd)};
        v = {second_moment(s, v.even, g.even), second_moment(s, v.odd, g.odd)};
        exp_avg.store(at, m, m_noise);
        exp_avg_sq.store(at, v, v_noise);
        if constexpr (kAmsgrad) {
          const Pair peak = max_exp_avg_sq.load(at);
          v = {larger(peak.even, v.even), larger(peak.odd, v.odd)};
          // The same noise keeps the stored peak at or above the stored moment.
          max_exp_avg_sq.store(at, v, v_noise);
        }
        new_m.store(in_block, m, m_noise);
        root_v.store(in_block, {hn::Sqrt(v.even), hn::Sqrt(v.odd)}, v_noise);
      }
    }

    for (std::int64_t line = 0; line < kBlockElements; line += kLineElements) {
      weights.prefetch(block + line);
      exp_avg.prefetch(block + line);  // here, so that both loops keep the memory busy
      for (std::int64_t pair = 0; pair < kLineElements; pair += kPairElements) {
        const std::int64_t in_block = line + pair;
        const Pair m = new_m.load(in_block);
        const Pair root = root_v.load(in_block);
        Pair w = weights.load(block + in_block);
        w = {new_weight(s, w.even, m.even, root.even), new_weight(s, w.odd, m.odd, root.odd)};
        weights.store(block + in_block, w, noise.value(in_block));
      }
    }
  }
}

template <class Gradient, class Moment, class Weights>
void update_as(const StepScalars& s, Weights weights, const UpdateSpans& spans, NoiseSource noise) {
  if (spans.max_exp_avg_sq != nullptr) {
    update<true, Weights, Gradient, Moment>(s, weights, spans, noise);
  } else {
    update<false, Weights, Gradient, Moment>(s, weights, spans, noise);
  }
}

inline void adamw_blocks(const StepScalars& s, const UpdateSpans& spans, NoiseSource noise) {
  using Pure = Bf16<Inputs::all_bf16>;
  using Mixed = Bf16<Inputs::mixed>;
  const bool wide_moments = spans.moment_format == Format::fp32;
  const bool wide_gradient = spans.gradient_format == Format::fp32;

  switch (spans.weight_format) {
    case WeightFormat::bf16:
      return wide_moments ? update_as<Mixed, Fp32>(s, Mixed{spans.weights}, spans, noise)
                          : update_as<Pure, Pure>(s, Pure{spans.weights}, spans, noise);
    case WeightFormat::bf16_split: {
      const SplitBf16 weights{{spans.weights, spans.master}};
      if (wide_gradient) {
        return wide_moments ? update_as<Fp32, Fp32>(s, weights, spans, noise)
                            : update_as<Fp32, Mixed>(s, weights, spans, noise);
      }
      return wide_moments ? update_as<Pure, Fp32>(s, weights, spans, noise)
                          : update_as<Pure, Pure>(s, weights, spans, noise);
    }
    case WeightFormat::fp16_split: {
      const SplitFp16 weights{{spans.weights, spans.master}};
      return wide_gradient ? update_as<Fp32, Fp32>(s, weights, spans, noise)
                           : update_as<Fp16, Fp32>(s, weights, spans, noise);
    }
    case WeightFormat::fp32:
      return wide_moments ? update_as<UnpairedFp32, UnpairedFp32>(s, UnpairedFp32{{spans.weights}},
                                                                  spans, noise)
                          : update_as<Fp32, Mixed>(s, Fp32{spans.weights}, spans, noise);
  }
}

inline void roof_blocks(const UpdateSpans& shared) {
  const UpdateSpans spans = shared;  // a copy, which the stores below cannot alias
  for (std::int64_t line = 0; line < spans.element_count; line += kLineElements) {
    prefetch_ahead<2>(spans.weights, line);
    prefetch_ahead<2>(spans.gradient, line);
    prefetch_ahead<2>(spans.exp_avg, line);
    prefetch_ahead<2>(spans.exp_avg_sq, line);
    for (std::int64_t pair = 0; pair < kLineElements; pair += kPairElements) {
      const std::int64_t byte = 2 * (line + pair);
      const WordVec g = load_words(spans.gradient + byte);
      const WordVec m = load_words(spans.exp_avg + byte);
      const WordVec v = load_words(spans.exp_avg_sq + byte);
      const WordVec w = load_words(spans.weights + byte);
      store_words(hn::Xor(m, g), spans.exp_avg + byte);
      store_words(hn::Xor(v, g), spans.exp_avg_sq + byte);
      store_words(hn::Xor(w, g), spans.weights + byte);
    }
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
