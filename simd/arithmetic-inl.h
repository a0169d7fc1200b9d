// Two ways to do the update's arithmetic. Each gives the same bits on every instruction set.
#if defined(OFFSTEP_SIMD_ARITHMETIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_ARITHMETIC_INL_H
#undef OFFSTEP_SIMD_ARITHMETIC_INL_H
#else
#define OFFSTEP_SIMD_ARITHMETIC_INL_H
#endif

#include <algorithm>

#include "simd/noise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

inline constexpr float kLeastDecay = 0x1p-40F;

// decay * stored + term, rounded once. The product must fit in 24 significant bits, and `decay`
// is zero or at least kLeastDecay.
HWY_INLINE Pair fused(FloatVec decay, Pair stored, Pair term) {
#if OFFSTEP_HAS_FMA
  return {hn::MulAdd(decay, stored.even, term.even), hn::MulAdd(decay, stored.odd, term.odd)};
#else
  // A product is exact unless it is flushed to zero, so only then is the sum done again, higher up.
  const Pair product = times(decay, stored);
  const Pair sum = plus(product, term);
  const auto is_zero = [](FloatVec x) OFFSTEP_INLINE { return hn::Eq(x, splat(0)); };
  if (HWY_LIKELY(hn::AllFalse(Floats(), hn::Or(is_zero(product.even), is_zero(product.odd)))))
    return sum;
  const auto even = hn::AndNot(is_zero(stored.even), is_zero(product.even));
  const auto odd = hn::AndNot(is_zero(stored.odd), is_zero(product.odd));
  if (HWY_LIKELY(hn::AllFalse(Floats(), hn::Or(even, odd)))) return sum;
  const FloatVec up = splat(0x1p64F);
  const Pair again = times(splat(0x1p-64F), plus(times(decay, times(up, stored)), times(up, term)));
  const auto is_small = [](FloatVec x) OFFSTEP_INLINE { return hn::Lt(hn::Abs(x), splat(1)); };
  return {hn::IfThenElse(hn::And(even, is_small(term.even)), again.even, sum.even),
          hn::IfThenElse(hn::And(odd, is_small(term.odd)), again.odd, sum.odd)};
#endif
}

// A weight's change before its division, which the update does one round later.
struct Fraction {
  Pair numerator, denominator;
  FloatVec seed;  // Bf16Arithmetic's alone
};

// Rounds each operation to fp32, as PyTorch does.
struct Fp32Arithmetic {
  // A beta or the weights' decay, for one block.
  static HWY_INLINE FloatVec decay(float factor, const BlockNoise& /*unused*/) {
    return splat(factor);
  }

  static HWY_INLINE Pair decayed_plus(FloatVec decay, Pair stored, Pair term) {
    return plus(times(decay, stored), term);
  }

  static HWY_INLINE Fraction fraction(const StepScalars& s, Pair m, Pair v) {
    return {times(splat(-s.step_size), m),
            {hn::Add(hn::Sqrt(v.even), splat(s.eps)), hn::Add(hn::Sqrt(v.odd), splat(s.eps))},
            splat(0)};
  }

  static HWY_INLINE Pair change(const Fraction& f) {
    return {hn::Div(f.numerator.even, f.denominator.even),
            hn::Div(f.numerator.odd, f.denominator.odd)};
  }
};

// For weights of eight significant bits and moments of no more, whose update the cores would
// otherwise limit. A weight's change is within a relative 4e-4 of Fp32Arithmetic's.
struct Bf16Arithmetic {
  // Elsewhere the products below could leave fp32's range, or the seed for zero would outweigh eps.
  static bool suits(const StepScalars& s) {
    return std::min({s.beta1, s.beta2, s.decay}) >= kLeastDecay && s.decay <= 1 &&  //
           s.eps >= 0x1p-48F && s.eps <= 1;
  }

  // Rounded stochastically to 16 significant bits, so that its product with a bf16 is exact.
  static HWY_INLINE FloatVec decay(float factor, const BlockNoise& noise) {
    return float_of(hn::And(hn::Add(bits_of(splat(factor)), noise.byte()), word(~0xFFU)));
  }

  static HWY_INLINE Pair decayed_plus(FloatVec decay, Pair stored, Pair term) {
    return fused(decay, stored, term);
  }

  // The divider takes the roots of the odd elements, while the other units do those of the even
  // ones. A seed h, within 4% of half the root, comes from halving the exponent. Heron's step would
  // then give root = h + v / 4h, and its division is merged with the update's:
  //   1 / (root + eps) = h / (h (h + eps) + v / 4).
  static HWY_INLINE Fraction fraction(const StepScalars& s, Pair m, Pair v) {
    constexpr float kCentred = 1.00033F;  // Heron's step always overshoots
    const FloatVec seed = float_of(average16(bits_of(v.even), word(0x3E760000)));
    const FloatVec rest = hn::Mul(seed, hn::Add(seed, splat(s.eps)));
    return {{hn::Mul(splat(-s.step_size * kCentred), m.even), hn::Mul(splat(-s.step_size), m.odd)},
            {fused(splat(0.25F), {v.even, v.even}, {rest, rest}).even,
             hn::Add(hn::Sqrt(v.odd), splat(s.eps))},
            seed};
  }

  // The numerator times the seed could overflow.
  static HWY_INLINE Pair change(const Fraction& f) {
    return {hn::Mul(f.numerator.even, hn::Div(f.seed, f.denominator.even)),
            hn::Div(f.numerator.odd, f.denominator.odd)};
  }
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
