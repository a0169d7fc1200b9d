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

// Unlike Max, this treats a NaN alike on every target.
HWY_INLINE FloatVec larger(FloatVec peak, FloatVec v) {
  return hn::IfThenElse(hn::Gt(peak, v), peak, v);
}

// The general version can do everything, and alone has amsgrad and L2 decay. The others give the
// same bits sooner, since even a branch that is never taken slows the loop.
enum class Version { usual, averaging, large_scales, general };

// What waits in the L1 cache from one block's sweep to the next.
struct Backlog {
  alignas(64) std::array<std::byte, sizeof(float) * kBlockElements> changes;
  std::array<Unscaled, 3> unscaled;
};

// The chain from a gradient to its weight is too long for a CPU to overlap the rounds of a plain
// loop, so this is a software pipeline. Each round makes the moments of one pair, the roots of the
// pair before, the quotients of the one before that, and the weights of a pair in the last block.
template <Version kVersion, class Arithmetic, class Weights, class Gradient, class Moments>
class Update {
 public:
  HWY_INLINE Update(const StepScalars& s, Weights weights, const UpdateSpans& spans,
                    Backlog& backlog)
      : s_(s),
        spans_(spans),
        weights_(weights),
        changes_{{backlog.changes.data()}},
        exp_avg_({spans.exp_avg, spans.scales[0]}, s.beta1, backlog.unscaled[0]),
        exp_avg_sq_({spans.exp_avg_sq, spans.scales[1]}, s.beta2, backlog.unscaled[1]),
        max_exp_avg_sq_({spans.max_exp_avg_sq, spans.scales[2]}, 1, backlog.unscaled[2]),
        m_{splat(0), splat(0)},
        v_{splat(0), splat(0)},
        fraction_{m_, v_, splat(0)} {}

  // Makes the moments of `block`, unless the span ends there, and the weights of the block before.
  // Both take the same noise, which is still independent for the quantities of any one element.
  HWY_INLINE void sweep(std::int64_t block, const BlockNoise& noise, bool has_moments,
                        bool has_weights) {
    const std::int64_t last_block = block - kBlockElements;
    const FloatVec decay = Arithmetic::decay(s_.decay, noise);
    if (has_moments) each_moment([&](auto& moment) OFFSTEP_INLINE { moment.open(block, noise); });

    HWY_UNROLL(1)
    for (std::int64_t stride = 0; stride < kBlockElements; stride += kStrideElements) {
      if (has_moments) prefetch(block, stride);
      if (has_weights) each_moment([&](auto& moment) OFFSTEP_INLINE { moment.flush(stride); });
      HWY_UNROLL(4)
      for (std::int64_t pair = 0; pair < kStrideElements; pair += kPairElements) {
        const std::int64_t at = stride + pair;
        const PairNoise dither = noise.pair(at);
        if (has_moments || stride == 0) advance_changes(at);
        if (has_moments) step_moments(block, at, dither);
        if (has_weights) {
          const Pair w = weights_.load(last_block + at);
          weights_.store(last_block + at, Arithmetic::decayed_plus(decay, w, changes_.load(at)),
                         dither.narrow);
        }
      }
    }

    if (has_moments) each_moment([&](auto& moment) OFFSTEP_INLINE { moment.settle(noise); });
    if (has_weights && averages())
      move_average(spans_, last_block, kBlockElements, spans_.ema_gain);
  }

 private:
  static constexpr bool kGeneral = kVersion == Version::general;
  template <Moment kMoment>
  using Cursor = typename Moments::template Cursor<kMoment, Arithmetic,
                                                   kGeneral || kVersion == Version::large_scales>;

  HWY_INLINE bool amsgrad() const { return kGeneral && spans_.max_exp_avg_sq != nullptr; }
  HWY_INLINE bool averages() const {
    return kGeneral ? spans_.ema != nullptr : kVersion == Version::averaging;
  }

  template <class Visit>
  HWY_INLINE void each_moment(const Visit& visit) {
    visit(exp_avg_);
    visit(exp_avg_sq_);
    if (amsgrad()) visit(max_exp_avg_sq_);
  }

  HWY_INLINE void prefetch(std::int64_t block, std::int64_t stride) {
    for (std::int64_t in_stride = 0; in_stride < kStrideElements; in_stride += kLineElements) {
      const std::int64_t line = stride + in_stride;
      read_only<Gradient>(spans_.gradient).prefetch(block + line);
      each_moment([&](auto& moment) OFFSTEP_INLINE { moment.prefetch(line); });
      weights_.prefetch(block - kBlockElements + line);
      if (averages()) prefetch_ahead<sizeof(float)>(spans_.ema, block - kBlockElements + line);
    }
  }

  HWY_INLINE void advance_changes(std::int64_t at) {
    changes_.store((at - 2 * kPairElements) & (kBlockElements - 1), Arithmetic::change(fraction_));
    fraction_ = Arithmetic::fraction(s_, m_, v_);
  }

  HWY_INLINE void step_moments(std::int64_t block, std::int64_t at, const PairNoise& dither) {
    Pair g = read_only<Gradient>(spans_.gradient).load(block + at);
    if (kGeneral && s_.l2 != 0) {
      g = plus(times(splat(s_.l2_scale), g), times(splat(s_.l2), weights_.load(block + at)));
    }
    m_ = exp_avg_.decayed_plus(at, times(splat(s_.gain1), g));
    v_ = exp_avg_sq_.decayed_plus(at, squared(times(splat(s_.root_gain2), g)));
    exp_avg_.store(at, m_, dither);
    exp_avg_sq_.store(at, v_, dither);
    if (!amsgrad()) return;
    const Pair peak = max_exp_avg_sq_.decayed(at);
    v_ = {larger(peak.even, v_.even), larger(peak.odd, v_.odd)};
    // The same noise keeps the stored peak at or above the stored moment.
    max_exp_avg_sq_.store(at, v_, dither);
  }

  StepScalars s_;
  UpdateSpans spans_;
  Weights weights_;
  UnpairedFp32 changes_;
  Cursor<Moment::first> exp_avg_;
  Cursor<Moment::second> exp_avg_sq_, max_exp_avg_sq_;
  Pair m_, v_;
  Fraction fraction_;
};

template <Version kVersion, class Arithmetic, class Gradient, class Moments, class Weights>
HWY_NOINLINE void update(const StepScalars& s, const Weights weights, const UpdateSpans& spans,
                         const NoiseSource source) {
  Backlog backlog;
  Update<kVersion, Arithmetic, Weights, Gradient, Moments> pipeline(s, weights, spans, backlog);
  const std::int64_t end = spans.element_count;
  for (std::int64_t block = 0; block <= end; block += kBlockElements) {
    // The middle of a span has a copy of the sweep without the branches for its ends, where that is
    // worth its time to compile.
    if constexpr (kVersion != Version::general && OFFSTEP_HAS_FMA) {
      for (; block > 0 && block < end; block += kBlockElements)
        pipeline.sweep(block, BlockNoise(source, block), true, true);
    }
    pipeline.sweep(block, BlockNoise(source, block), block != end, block != 0);
  }
}

inline Version version_for(const StepScalars& s, const UpdateSpans& spans) {
  if (spans.max_exp_avg_sq != nullptr || s.l2 != 0) return Version::general;
  if (has_large_scales(spans))
    return spans.ema != nullptr ? Version::general : Version::large_scales;
  return spans.ema != nullptr ? Version::averaging : Version::usual;
}

// Memory limits the wider formats, so two versions are enough for them.
template <class Gradient, class Moments, class Weights>
void update_as(const StepScalars& s, Weights weights, const UpdateSpans& spans, NoiseSource noise) {
  if (version_for(s, spans) == Version::usual)
    return update<Version::usual, Fp32Arithmetic, Gradient, Moments>(s, weights, spans, noise);
  update<Version::general, Fp32Arithmetic, Gradient, Moments>(s, weights, spans, noise);
}

// The arithmetic follows from the scalars alone, so it is the same however a tensor is cut up.
template <class Moments, class Pure>
void update_bf16(const StepScalars& s, Pure weights, const UpdateSpans& spans, NoiseSource noise) {
  if (!Bf16Arithmetic::suits(s))
    return update<Version::general, Fp32Arithmetic, Pure, Moments>(s, weights, spans, noise);
  const Version version = version_for(s, spans);
  if (version == Version::usual)
    return update<Version::usual, Bf16Arithmetic, Pure, Moments>(s, weights, spans, noise);
  if (version == Version::averaging)
    return update<Version::averaging, Bf16Arithmetic, Pure, Moments>(s, weights, spans, noise);
  if constexpr (std::is_same_v<Moments, Int8>) {
    if (version == Version::large_scales)
      return update<Version::large_scales, Bf16Arithmetic, Pure, Moments>(s, weights, spans, noise);
  }
  update<Version::general, Bf16Arithmetic, Pure, Moments>(s, weights, spans, noise);
}

inline void adamw_blocks(const StepScalars& s, const UpdateSpans& spans, NoiseSource noise) {
  using Pure = PureBf16;
  using Mixed = Bf16<Inputs::mixed>;
  const bool wide_moments = spans.moment_format == Format::fp32;
  const bool int8_moments = spans.moment_format == Format::int8;
  const bool wide_gradient = spans.gradient_format == Format::fp32;

  switch (spans.weight_format) {
    case WeightFormat::bf16:
      if (wide_moments) return update_as<Mixed, Plain<Fp32>>(s, Mixed{spans.weights}, spans, noise);
      return int8_moments ? update_bf16<Int8>(s, Pure{spans.weights}, spans, noise)
                          : update_bf16<Plain<Pure>>(s, Pure{spans.weights}, spans, noise);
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
