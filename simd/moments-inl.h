// A moment's storage, one block at a time. The update loads and stores every pair, calls settle(),
// and then flushes every row.
#ifndef OFFSTEP_SIMD_MOMENTS_TABLE_H
#define OFFSTEP_SIMD_MOMENTS_TABLE_H

#include <bit>
#include <cmath>

#include "simd/int8.h"

namespace offstep::simd {

// A first moment that is too small for its block is above this code with the odds that leave it
// unbiased: it is that of a random fraction of the least code. Under the smallest scales even a
// zero could be above it, so there nothing is rounded up.
constexpr int random_threshold(std::uint16_t noise, int scale) {
  const float fraction = (static_cast<float>(noise >> 1) + 0.5F) * 0x1p-15F;
  return scale < 16 ? kLeastCode - 1 : (std::bit_cast<int>(fraction) >> 20) - 8 * 127 + kLeastCode;
}

inline constexpr int kLargestPower = 127;  // of two, in fp32

// Whether any block is so large or so small that decaying it could leave fp32's range. A block of
// zeros counts as small.
inline bool has_extreme_scales(const UpdateSpans& spans, const StepScalars& s) {
  if (spans.moment_format != Format::int8) return false;
  const int least = 1 - std::ilogb(std::max(std::min(s.beta1, s.beta2), 0x1p-126F));
  int found = 0;
  for (const std::byte* scales : {spans.scales[0], spans.scales[1]}) {
    for (std::int64_t i = 0; i < spans.element_count / kBlockElements; ++i) {
      const int scale = std::to_integer<int>(scales[i]);
      found |= static_cast<int>(scale < least) | static_cast<int>(scale > kLargestPower);
    }
  }
  return found != 0;
}

// One moment's array, and its scales if it is int8.
struct MomentSpan {
  std::byte* values;
  std::byte* scales;
};

// bf16 bits that wait for their block's scale.
struct alignas(64) Unscaled : std::array<std::uint16_t, kBlockElements> {};

}  // namespace offstep::simd
#endif

#if defined(OFFSTEP_SIMD_MOMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_MOMENTS_INL_H
#undef OFFSTEP_SIMD_MOMENTS_INL_H
#else
#define OFFSTEP_SIMD_MOMENTS_INL_H
#endif

#include "simd/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// Stores moments in a format in which each element stands alone.
template <class Storage>
struct Plain {
  // One block of one moment, while the update works on it.
  template <Moment kMoment, bool kGeneral>
  class Block {
   public:
    HWY_INLINE Block(MomentSpan span, std::int64_t start, float decay, Unscaled& /*unused*/)
        : storage_{span.values}, start_(start), decay_(splat(decay)) {}

    HWY_INLINE void prefetch(std::int64_t line) const { storage_.prefetch(start_ + line); }

    HWY_INLINE Pair decayed(std::int64_t at) const {
      return times(decay_, storage_.load(start_ + at));
    }

    HWY_INLINE Pair decayed_plus(std::int64_t at, Pair term) const {
      return plus(decayed(at), term);
    }

    HWY_INLINE void store(std::int64_t at, Pair value, const MomentNoise& noise) const {
      storage_.store(start_ + at, value, kMoment == Moment::first ? noise.first : noise.second);
    }

    HWY_INLINE void settle(const BlockNoise& /*unused*/) const {}
    HWY_INLINE void flush(std::int64_t /*row*/) const {}

   private:
    Storage storage_;
    std::int64_t start_;
    FloatVec decay_;
  };
};

// Stores moments as the codes and block scales that simd/int8.h describes.
struct Int8 {
  // One block of one moment, while the update works on it.
  template <Moment kMoment, bool kGeneral>
  class Block {
   public:
    HWY_INLINE Block(MomentSpan span, std::int64_t start, float decay, Unscaled& unscaled)
        : codes_(span.values + start),
          scale_byte_(span.scales + start / kBlockElements),
          unscaled_(unscaled.data()),
          scale_(std::to_integer<int>(*scale_byte_)),
          decay_(splat(shortened(decay) * power_of_two(HWY_MIN(scale_, kLargestPower)))),
          largest_(word(0)) {}

    HWY_INLINE void prefetch(std::int64_t line) const {
      if (line % kRowElements == 0) hwy::Prefetch(codes_ + line + kPrefetchBytes / 2);
    }

    HWY_INLINE Pair decayed(std::int64_t at) const {
      Pair value = unscaled_values(at);
      if (kGeneral && scale_ > kLargestPower) {
        const bool is_finite = scale_ != kNotFiniteScale;
        value = times(splat(is_finite ? power_of_two(scale_ - kLargestPower) : kNan), value);
      }
      return times(decay_, value);
    }

    // The product is exact unless the scale is extreme, so fusing it changes no bit.
    HWY_INLINE Pair decayed_plus(std::int64_t at, Pair term) const {
      if constexpr (kGeneral) return plus(decayed(at), term);
      const Pair value = unscaled_values(at);
      return {hn::MulAdd(decay_, value.even, term.even), hn::MulAdd(decay_, value.odd, term.odd)};
    }

    // The noise can carry a NaN's payload away. The weight is NaN all the same.
    HWY_INLINE void store(std::int64_t at, Pair value, const MomentNoise& noise) {
      const WordVec words = pack_high_halves(hn::Add(bits_of(value.even), noise.wide),
                                             hn::Add(bits_of(value.odd), noise.wide));
      store_words(words, reinterpret_cast<std::byte*>(unscaled_ + at));
      largest_ = max16(largest_, magnitudes(words));
    }

    HWY_INLINE void settle(const BlockNoise& noise) {
      scale_ = scale_for(kMoment, largest_half(largest_));
      *scale_byte_ = static_cast<std::byte>(scale_);
      if (HWY_UNLIKELY(scale_ == kNotFiniteScale)) std::fill_n(unscaled_, kBlockElements, 0);
      threshold_ = kMoment == Moment::first ? random_threshold(noise.spare(), scale_) : kFloorCode;
    }

#if HWY_TARGET == HWY_SCALAR
    HWY_INLINE void flush(std::int64_t row) const {
      for (std::int64_t at = row; at < row + kRowElements; ++at)
        codes_[at] = std::byte{code_for(kMoment, unscaled_[at], scale_, threshold_)};
    }
#else
    // code_for(), on vectors.
    HWY_INLINE void flush(std::int64_t row) const {
      using Shorts = hn::RebindToSigned<Halves>;
      using Codes =
          hn::Repartition<std::conditional_t<kMoment == Moment::first, std::int8_t, std::uint8_t>,
                          Words>;
      const auto base = hn::Set(Shorts(), static_cast<std::int16_t>(8 * scale_));
      const auto least = hn::Set(Codes(), kMoment == Moment::first ? kLeastCode : kFloorCode);
      HWY_UNROLL(4)
      for (std::int64_t in_row = 0; in_row < kRowElements; in_row += 2 * kPairElements) {
        const std::int64_t at = row + in_row;
        const WordVec low = load_words(reinterpret_cast<std::byte*>(unscaled_ + at));
        const WordVec high =
            load_words(reinterpret_cast<std::byte*>(unscaled_ + at + kPairElements));
        const auto a =
            hn::BitCast(Shorts(), hn::ShiftRight<4>(hn::BitCast(Halves(), magnitudes(low))));
        const auto b =
            hn::BitCast(Shorts(), hn::ShiftRight<4>(hn::BitCast(Halves(), magnitudes(high))));
        auto codes = narrow_two(Codes(), hn::Sub(a, base), hn::Sub(b, base));
        if constexpr (kMoment == Moment::first) {
          const auto signs =
              narrow_two(Codes(), hn::BitCast(Shorts(), low), hn::BitCast(Shorts(), high));
          codes = hn::IfThenElseZero(
              hn::Gt(codes, hn::Set(Codes(), static_cast<std::int8_t>(threshold_))),
              hn::Max(codes, least));
          codes = hn::Or(codes, hn::And(signs, hn::Set(Codes(), -128)));
        } else {
          codes = hn::Max(codes, hn::Min(narrow_two(Codes(), a, b), least));
        }
        store_words(in_order(hn::BitCast(Words(), codes)), codes_ + at);
      }
    }
#endif

   private:
    static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

    static HWY_INLINE float power_of_two(int exponent) {
      return std::bit_cast<float>((127 + exponent) << 23);
    }

    static HWY_INLINE WordVec magnitudes(WordVec words) {
      return kMoment == Moment::first ? hn::And(words, word(0x7FFF7FFF)) : words;
    }

    // To 20 bits, so that its product with a code is exact. It stays below 1 if it was.
    static HWY_INLINE float shortened(float decay) {
      const float nearest = std::bit_cast<float>((std::bit_cast<int>(decay) + 8) & ~15);
      return decay < 1 ? std::min(nearest, 1 - 0x1p-20F) : decay;
    }

    // A code goes to the bottom of fp32's exponents, where its zero is zero. The scale is part of
    // the decay.
    HWY_INLINE Pair unscaled_values(std::int64_t at) const {
      if constexpr (kMoment == Moment::second) {
        const WordVec codes = load_bytes(codes_ + at);
        return {float_of(hn::ShiftLeft<20>(codes)), float_of(high_half_times_16(codes))};
      }
      const WordVec codes = load_signed_bytes(codes_ + at);
      return {float_of(hn::And(hn::ShiftLeft<20>(codes), word(0x87F00000))),
              float_of(hn::And(hn::ShiftLeft<4>(codes), word(0x87F00000)))};
    }

    std::byte* codes_;
    std::byte* scale_byte_;
    std::uint16_t* unscaled_;
    int threshold_ = 0;
    int scale_;
    FloatVec decay_;
    WordVec largest_;
  };
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
