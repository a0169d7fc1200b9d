// A moment's storage, one block at a time. The update opens a block, loads and stores every pair,
// and settles it. It then flushes each stride, before it stores that stride of the next block.
#ifndef OFFSTEP_SIMD_MOMENTS_TABLE_H
#define OFFSTEP_SIMD_MOMENTS_TABLE_H

#include <bit>
#include <limits>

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

constexpr bool is_large(int scale) {
  return scale > kLargestPower && scale != kNotFiniteScale;
}

// The part of each scale that is multiplied into a block's decay.
inline constexpr auto kFoldedScales = [] {
  std::array<float, kNotFiniteScale + 1> powers{};
  for (int scale = 0; scale < kNotFiniteScale; ++scale)
    powers[scale] = std::bit_cast<float>((127 + std::min(scale, kLargestPower)) << 23);
  powers[kNotFiniteScale] = std::numeric_limits<float>::quiet_NaN();
  return powers;
}();

// Whether any block's scale is too large to be part of its decay.
inline bool has_large_scales(const UpdateSpans& spans) {
  if (spans.moment_format != Format::int8) return false;
  int found = 0;
  for (const std::byte* scales : {spans.scales[0], spans.scales[1]}) {
    for (std::int64_t i = 0; i < spans.element_count / kBlockElements; ++i)
      found |= static_cast<int>(is_large(std::to_integer<int>(scales[i])));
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

// Where such a block's codes go, and how they are made.
struct SettledBlock {
  std::byte* codes = nullptr;
  int scale = 0, threshold = 0;
};

}  // namespace offstep::simd
#endif

#if defined(OFFSTEP_SIMD_MOMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_MOMENTS_INL_H
#undef OFFSTEP_SIMD_MOMENTS_INL_H
#else
#define OFFSTEP_SIMD_MOMENTS_INL_H
#endif

#include "simd/arithmetic-inl.h"
#include "simd/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// Stores moments in a format in which each element stands alone.
template <class Storage>
struct Plain {
  // The update's place in one moment's array.
  template <Moment kMoment, class Arithmetic, bool kLargeScales>
  class Cursor {
   public:
    HWY_INLINE Cursor(MomentSpan span, float beta, Unscaled& /*unused*/)
        : storage_{span.values}, beta_(beta), decay_(splat(0)) {}

    HWY_INLINE void open(std::int64_t block, const BlockNoise& noise) {
      start_ = block;
      decay_ = Arithmetic::decay(beta_, noise);
    }

    HWY_INLINE void prefetch(std::int64_t line) const { storage_.prefetch(start_ + line); }

    HWY_INLINE Pair decayed(std::int64_t at) const {
      return times(decay_, storage_.load(start_ + at));
    }

    HWY_INLINE Pair decayed_plus(std::int64_t at, Pair term) const {
      return Arithmetic::decayed_plus(decay_, storage_.load(start_ + at), term);
    }

    // An element's second moment takes the bits that rounded its neighbour's first.
    HWY_INLINE void store(std::int64_t at, Pair value, const PairNoise& noise) const {
      const Dither swapped{noise.narrow.odd, noise.narrow.even};
      storage_.store(start_ + at, value, kMoment == Moment::first ? noise.narrow : swapped);
    }

    HWY_INLINE void settle(const BlockNoise& /*unused*/) const {}
    HWY_INLINE void flush(std::int64_t /*stride*/) const {}

   private:
    Storage storage_;
    std::int64_t start_ = 0;
    float beta_;
    FloatVec decay_;
  };
};

// Stores moments as the codes and block scales that simd/int8.h describes.
struct Int8 {
  // The update's place in one moment's array.
  template <Moment kMoment, class Arithmetic, bool kLargeScales>
  class Cursor {
   public:
    HWY_INLINE Cursor(MomentSpan span, float beta, Unscaled& unscaled)
        : span_(span),
          unscaled_(unscaled.data()),
          beta_(shortened(beta)),
          decay_(splat(0)),
          largest_(word(0)) {}

    HWY_INLINE void open(std::int64_t block, const BlockNoise& /*unused*/) {
      start_ = block;
      const int scale = std::to_integer<int>(scale_byte());
      decay_ = splat(beta_ * kFoldedScales[scale]);
      if constexpr (kLargeScales)
        rest_of_scale_ = kFoldedScales[is_large(scale) ? scale - kLargestPower : 0];
      largest_ = word(0);
    }

    HWY_INLINE void prefetch(std::int64_t line) const {
      // Narrower strides ask for each row twice, which is cheaper than a branch.
      if (kStrideElements < kRowElements || line % kRowElements == 0)
        hwy::Prefetch(span_.values + start_ + line + kPrefetchBytes / 2);
    }

    HWY_INLINE Pair decayed(std::int64_t at) const { return times(decay_, load(at)); }

    HWY_INLINE Pair decayed_plus(std::int64_t at, Pair term) const {
      return fused(decay_, load(at), term);
    }

    // The noise can carry a NaN's payload away. The weight is NaN all the same.
    HWY_INLINE void store(std::int64_t at, Pair value, const PairNoise& noise) {
      const WordVec words = pack_high_halves(hn::Add(bits_of(value.even), noise.wide),
                                             hn::Add(bits_of(value.odd), noise.wide));
      store_words(words, reinterpret_cast<std::byte*>(unscaled_ + at));
      largest_ = max16(largest_, magnitudes(words));
    }

    HWY_INLINE void settle(const BlockNoise& noise) {
      const int scale = scale_for(kMoment, largest_half(largest_));
      scale_byte() = static_cast<std::byte>(scale);
      if (HWY_UNLIKELY(scale == kNotFiniteScale)) clear_unscaled();
      settled_ = {span_.values + start_, scale,
                  kMoment == Moment::first ? random_threshold(noise.spare(), scale) : kFloorCode};
    }

#if HWY_TARGET == HWY_SCALAR
    HWY_INLINE void flush(std::int64_t stride) const {
      const auto [codes, scale, threshold] = settled_;
      for (std::int64_t at = stride; at < stride + kStrideElements; ++at)
        codes[at] = std::byte{code_for(kMoment, unscaled_[at], scale, threshold)};
    }
#else
    // code_for(), on vectors.
    HWY_INLINE void flush(std::int64_t stride) const {
      using Shorts = hn::RebindToSigned<Halves>;
      using Codes =
          hn::Repartition<std::conditional_t<kMoment == Moment::first, std::int8_t, std::uint8_t>,
                          Words>;
      const auto base = hn::Set(Shorts(), static_cast<std::int16_t>(8 * settled_.scale));
      const auto least = hn::Set(Codes(), kMoment == Moment::first ? kLeastCode : kFloorCode);
      for (std::int64_t in_stride = 0; in_stride < kStrideElements;
           in_stride += 2 * kPairElements) {
        const std::int64_t at = stride + in_stride;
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
              hn::Gt(codes, hn::Set(Codes(), static_cast<std::int8_t>(settled_.threshold))),
              hn::Max(codes, least));
          codes = hn::Or(codes, hn::And(signs, hn::Set(Codes(), -128)));
        } else {
          codes = hn::Max(codes, hn::Min(narrow_two(Codes(), a, b), least));
        }
        store_words(in_order(hn::BitCast(Words(), codes)), settled_.codes + at);
      }
    }
#endif

   private:
    // The compiler's own memset is slow to start.
    HWY_INLINE void clear_unscaled() const {
      HWY_UNROLL(16)
      for (std::int64_t at = 0; at < kBlockElements; at += kPairElements)
        store_words(word(0), reinterpret_cast<std::byte*>(unscaled_ + at));
    }

    HWY_INLINE std::byte& scale_byte() const {
      return span_.scales[static_cast<std::size_t>(start_) / kBlockElements];
    }

    static HWY_INLINE WordVec magnitudes(WordVec words) {
      return kMoment == Moment::first ? hn::And(words, word(0x7FFF7FFF)) : words;
    }

    // To 20 bits, so that its product with a code is exact. It stays below 1 if it was.
    static HWY_INLINE float shortened(float decay) {
      const float nearest = std::bit_cast<float>((std::bit_cast<int>(decay) + 8) & ~15);
      if (decay < kLeastDecay) return 0;
      return decay < 1 ? std::min(nearest, 1 - 0x1p-20F) : decay;
    }

    // A code goes to the bottom of fp32's exponents, where its zero is zero. The scale is part of
    // the decay, as far as fp32's range allows.
    HWY_INLINE Pair load(std::int64_t at) const {
      const std::byte* from = span_.values + start_ + at;
      const WordVec codes = kMoment == Moment::first
                                ? hn::And(load_signed_bytes(from), word(0x087F087F))
                                : load_bytes(from);
      const Pair values{float_of(hn::ShiftLeft<20>(codes)), float_of(high_half_times_16(codes))};
      return kLargeScales ? times(splat(rest_of_scale_), values) : values;
    }

    MomentSpan span_;
    std::uint16_t* unscaled_;
    std::int64_t start_ = 0;
    float beta_;
    float rest_of_scale_ = 1;
    SettledBlock settled_;
    FloatVec decay_;
    WordVec largest_;
  };
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
