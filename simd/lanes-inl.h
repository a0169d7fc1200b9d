// Vector types, and the 16-bit operations on halves of 32-bit lanes.
// Included once for each target, hence Highway's toggling guard.
#if defined(OFFSTEP_SIMD_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_LANES_INL_H
#undef OFFSTEP_SIMD_LANES_INL_H
#else
#define OFFSTEP_SIMD_LANES_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "simd/kernels.h"

// Whether hn::MulAdd rounds once. Only CPUs from before 2013 cannot.
#define OFFSTEP_HAS_FMA ((HWY_TARGET & (HWY_AVX2 | HWY_AVX3 | HWY_NEON)) != 0)

// HWY_INLINE, for a lambda.
#define OFFSTEP_INLINE HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Words = hn::RebindToUnsigned<Floats>;
using Ints = hn::RebindToSigned<Floats>;
using FloatVec = hn::Vec<Floats>;
using WordVec = hn::Vec<Words>;

// The even and odd elements of a run, as fp32. Two bf16 values share a lane, so they unpack with no
// shuffle. Never default-construct one: GCC builds that constructor for the wrong target.
struct Pair {
  FloatVec even, odd;
};
inline constexpr std::int64_t kLanes = hn::MaxLanes(Floats());
inline constexpr std::int64_t kPairElements = 2 * kLanes;
// A whole number of cache lines of bf16, and of vectors of bytes.
inline constexpr std::int64_t kStrideElements = HWY_MAX(kLineElements, 2 * kPairElements);
inline constexpr std::int64_t kPrefetchBytes = 1024;

HWY_INLINE FloatVec splat(float value) {
  return hn::Set(Floats(), value);
}
HWY_INLINE WordVec word(std::uint32_t value) {
  return hn::Set(Words(), value);
}
HWY_INLINE WordVec bits_of(FloatVec value) {
  return hn::BitCast(Words(), value);
}
HWY_INLINE FloatVec float_of(WordVec bits) {
  return hn::BitCast(Floats(), bits);
}
HWY_INLINE WordVec low_half(WordVec bits) {
  return hn::And(bits, word(0xFFFF));
}
HWY_INLINE WordVec high_half(WordVec bits) {
  return hn::And(bits, word(0xFFFF0000));
}

HWY_INLINE Pair unpack_halves(WordVec words) {
  return {float_of(hn::ShiftLeft<16>(words)), float_of(high_half(words))};
}
HWY_INLINE Pair times(FloatVec factor, Pair pair) {
  return {hn::Mul(factor, pair.even), hn::Mul(factor, pair.odd)};
}
HWY_INLINE Pair plus(Pair a, Pair b) {
  return {hn::Add(a.even, b.even), hn::Add(a.odd, b.odd)};
}

// add16 and multiply16 work modulo 2^16 on lanes whose high halves are zero. The two that load
// bytes give each a half.
#if HWY_TARGET == HWY_SCALAR
HWY_INLINE WordVec add16(WordVec a, WordVec b) {
  return low_half(hn::Add(a, b));
}
HWY_INLINE WordVec multiply16(WordVec a, WordVec b) {
  return low_half(hn::Mul(a, b));
}
HWY_INLINE WordVec join_halves(WordVec high, WordVec low) {
  return hn::Or(high_half(high), low_half(low));
}
HWY_INLINE WordVec max16(WordVec a, WordVec b) {
  return join_halves(hn::Max(a, b), hn::Max(low_half(a), low_half(b)));
}
HWY_INLINE WordVec average16(WordVec a, WordVec b) {
  const auto average = [](WordVec x, WordVec y) {
    return hn::ShiftRight<1>(hn::Add(hn::Add(x, y), word(1)));
  };
  return hn::Or(hn::ShiftLeft<16>(average(hn::ShiftRight<16>(a), hn::ShiftRight<16>(b))),
                average(low_half(a), low_half(b)));
}
HWY_INLINE int largest_half(WordVec words) {
  return static_cast<int>(hn::GetLane(hn::Max(low_half(words), hn::ShiftRight<16>(words))));
}
HWY_INLINE WordVec high_half_times_16(WordVec words) {
  return hn::ShiftLeft<4>(high_half(words));
}
HWY_INLINE WordVec load_bytes(const std::byte* from) {
  return word(std::to_integer<std::uint32_t>(from[0]) | std::to_integer<std::uint32_t>(from[1])
                                                            << 16);
}
HWY_INLINE WordVec load_signed_bytes(const std::byte* from) {
  const std::uint32_t bytes = hn::GetLane(load_bytes(from));
  return word(bytes | (bytes & 0x00800080) * 0x1FE);
}
// A 16-bit array may start between two words, which a scalar word access must be told.
HWY_INLINE WordVec load_words(const std::byte* from) {
  std::uint32_t value = 0;
  hwy::CopyBytes<4>(from, &value);
  return word(value);
}
HWY_INLINE void store_words(WordVec words, std::byte* to) {
  const std::uint32_t value = hn::GetLane(words);
  hwy::CopyBytes<4>(&value, to);
}
#else
using Halves = hn::Repartition<std::uint16_t, Words>;
HWY_INLINE WordVec add16(WordVec a, WordVec b) {
  return hn::BitCast(Words(), hn::Add(hn::BitCast(Halves(), a), hn::BitCast(Halves(), b)));
}
HWY_INLINE WordVec multiply16(WordVec a, WordVec b) {
  return hn::BitCast(Words(), hn::Mul(hn::BitCast(Halves(), a), hn::BitCast(Halves(), b)));
}
HWY_INLINE WordVec join_halves(WordVec high, WordVec low) {
#if HWY_TARGET == HWY_AVX2
  return WordVec{_mm256_blend_epi16(high.raw, low.raw, 0x55)};  // Highway 1.0 uses a byte blend
#elif HWY_TARGET == HWY_SSE4
  return WordVec{_mm_blend_epi16(high.raw, low.raw, 0x55)};
#else
  return hn::BitCast(Words(), hn::OddEven(hn::BitCast(Halves(), high), hn::BitCast(Halves(), low)));
#endif
}
HWY_INLINE WordVec max16(WordVec a, WordVec b) {
  return hn::BitCast(Words(), hn::Max(hn::BitCast(Halves(), a), hn::BitCast(Halves(), b)));
}
HWY_INLINE WordVec average16(WordVec a, WordVec b) {
  return hn::BitCast(Words(), hn::AverageRound(hn::BitCast(Halves(), a), hn::BitCast(Halves(), b)));
}
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
// One instruction finds the least of eight halves, and Highway 1.0 does not use it.
template <class Tag>
HWY_INLINE int largest_lane(Tag /*unused*/, hn::Vec<Tag> halves) {
  if constexpr (sizeof halves == sizeof(__m128i)) {
    return ~_mm_cvtsi128_si32(_mm_minpos_epu16(hn::Not(halves).raw)) & 0xFFFF;
  } else {
    const hn::Half<Tag> half;
    return largest_lane(half, hn::Max(hn::LowerHalf(halves), hn::UpperHalf(half, halves)));
  }
}
HWY_INLINE int largest_half(WordVec words) {
  return largest_lane(Halves(), hn::BitCast(Halves(), words));
}
#else
HWY_INLINE int largest_half(WordVec words) {
  return static_cast<int>(
      hn::GetLane(hn::MaxOfLanes(Words(), max16(words, hn::ShiftLeft<16>(words)))) >> 16);
}
#endif
HWY_INLINE WordVec high_half_times_16(WordVec words) {
  return multiply16(words, word(16 << 16));
}
HWY_INLINE WordVec load_bytes(const std::byte* from) {
  const auto bytes =
      hn::LoadU(hn::Rebind<std::uint8_t, Halves>(), reinterpret_cast<const std::uint8_t*>(from));
  return hn::BitCast(Words(), hn::PromoteTo(Halves(), bytes));
}
HWY_INLINE WordVec load_signed_bytes(const std::byte* from) {
  const auto bytes =
      hn::LoadU(hn::Rebind<std::int8_t, Halves>(), reinterpret_cast<const std::int8_t*>(from));
  return hn::BitCast(Words(), hn::PromoteTo(hn::RebindToSigned<Halves>(), bytes));
}
// Two vectors of int16 to one of bytes, saturating, in an order that in_order() puts right.
template <class Bytes, class ShortVec>
HWY_INLINE hn::Vec<Bytes> narrow_two(Bytes bytes, ShortVec low, ShortVec high) {
  [[maybe_unused]] constexpr bool kSigned = std::is_signed_v<hn::TFromD<Bytes> >;
#if HWY_TARGET == HWY_AVX2  // Highway 1.0 narrows one vector at a time
  const __m256i packed =
      kSigned ? _mm256_packs_epi16(low.raw, high.raw) : _mm256_packus_epi16(low.raw, high.raw);
  return hn::BitCast(bytes, WordVec{packed});
#elif HWY_TARGET == HWY_AVX3
  const __m512i packed =
      kSigned ? _mm512_packs_epi16(low.raw, high.raw) : _mm512_packus_epi16(low.raw, high.raw);
  return hn::BitCast(bytes, WordVec{packed});
#else
  const hn::Half<Bytes> half;
  return hn::Combine(bytes, hn::DemoteTo(half, high), hn::DemoteTo(half, low));
#endif
}
HWY_INLINE WordVec in_order(WordVec narrowed) {
#if HWY_TARGET == HWY_AVX2
  return WordVec{_mm256_permute4x64_epi64(narrowed.raw, 0xD8)};
#elif HWY_TARGET == HWY_AVX3
  return WordVec{_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), narrowed.raw)};
#else
  return narrowed;
#endif
}
HWY_INLINE WordVec load_words(const std::byte* from) {
  return hn::BitCast(Words(), hn::LoadU(Halves(), reinterpret_cast<const std::uint16_t*>(from)));
}
HWY_INLINE void store_words(WordVec words, std::byte* to) {
  hn::StoreU(hn::BitCast(Halves(), words), Halves(), reinterpret_cast<std::uint16_t*>(to));
}
#endif

// Asks for the lines that hold kLineElements values, some way ahead of element `at`.
template <std::int64_t kElementBytes>
HWY_INLINE void prefetch_ahead(const std::byte* array, std::int64_t at,
                               std::int64_t distance = kPrefetchBytes) {
  for (std::int64_t line = 0; line < kLineElements * kElementBytes; line += 64) {
    hwy::Prefetch(array + at * kElementBytes + distance + line);
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
