// Storage formats: each loads pairs of fp32 vectors from memory, and stores them back.
#if defined(OFFSTEP_SIMD_STORAGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_STORAGE_INL_H
#undef OFFSTEP_SIMD_STORAGE_INL_H
#else
#define OFFSTEP_SIMD_STORAGE_INL_H
#endif

#include "simd/lanes-inl.h"
#include "simd/noise-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// Rounding adds to the bits, which could carry a NaN's payload into its sign and leave a zero.
HWY_INLINE WordVec roundable_bits(FloatVec value) {
  return bits_of(hn::IfThenElse(hn::Eq(value, value), value, float_of(word(0x7FC00000))));
}

HWY_INLINE WordVec pack_high_halves(WordVec even, WordVec odd) {
#if HWY_TARGET == HWY_AVX3  // a masked shuffle moves and joins at once
  const __m512i high_bytes = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return WordVec{_mm512_mask_shuffle_epi8(odd.raw, 0x3333333333333333, even.raw, high_bytes)};
#else
  return join_halves(odd, hn::ShiftRight<16>(even));
#endif
}

// Where every input is bf16, a NaN has nothing in its low half, and needs no care.
enum class Inputs { all_bf16, mixed };

// An array of bf16 values, which are rounded stochastically when they are stored.
template <Inputs kInputs>
struct Bf16 {
  std::byte* data;

  HWY_INLINE void prefetch(std::int64_t at) const { prefetch_ahead<2>(data, at); }

  HWY_INLINE Pair load(std::int64_t at) const { return unpack_halves(load_words(data + 2 * at)); }

  HWY_INLINE void store(std::int64_t at, Pair value, Dither dither) const {
    const WordVec even = hn::Add(bits(value.even), dither.even);
    const WordVec odd = hn::Add(bits(value.odd), dither.odd);
    store_words(pack_high_halves(even, odd), data + 2 * at);
  }

  static HWY_INLINE WordVec bits(FloatVec value) {
    return kInputs == Inputs::all_bf16 ? bits_of(value) : roundable_bits(value);
  }
};

using PureBf16 = Bf16<Inputs::all_bf16>;

// An array of fp32 values, which are paired in the same order as bf16 ones.
struct Fp32 {
  std::byte* data;

  HWY_INLINE void prefetch(std::int64_t at) const { prefetch_ahead<4>(data, at); }

  HWY_INLINE Pair load(std::int64_t at) const {
    Pair pair{splat(0), splat(0)};
    hn::LoadInterleaved2(Floats(), reinterpret_cast<const float*>(data) + at, pair.even, pair.odd);
    return pair;
  }

  HWY_INLINE void store(std::int64_t at, Pair value, Dither /*unused*/) const {
    hn::StoreInterleaved2(value.even, value.odd, Floats(), reinterpret_cast<float*>(data) + at);
  }
};

// fp32 where every array is fp32 and nothing is rounded, so that lanes need not be paired up.
struct UnpairedFp32 : Fp32 {
  HWY_INLINE Pair load(std::int64_t at) const {
    const float* from = reinterpret_cast<const float*>(data) + at;
    return {hn::LoadU(Floats(), from), hn::LoadU(Floats(), from + kLanes)};
  }

  HWY_INLINE void store(std::int64_t at, Pair value, Dither /*unused*/) const { store(at, value); }

  HWY_INLINE void store(std::int64_t at, Pair value) const {
    float* to = reinterpret_cast<float*>(data) + at;
    hn::StoreU(value.even, Floats(), to);
    hn::StoreU(value.odd, Floats(), to + kLanes);
  }
};

// For reading bf16 beside such arrays.
struct UnpairedBf16 {
  std::byte* data;

  HWY_INLINE void prefetch(std::int64_t at) const { prefetch_ahead<2>(data, at); }

  HWY_INLINE Pair load(std::int64_t at) const { return {widened(at), widened(at + kLanes)}; }

  HWY_INLINE FloatVec widened(std::int64_t at) const {
    const auto halves = hn::LoadU(hn::Rebind<std::uint16_t, Words>(),
                                  reinterpret_cast<const std::uint16_t*>(data) + at);
    return float_of(hn::ShiftLeft<16>(hn::PromoteTo(Words(), halves)));
  }
};

// A master weight, kept as the model's own weight and a signed 16-bit remainder.
struct Split {
  std::byte* weights;
  std::byte* remainders;

  HWY_INLINE void prefetch(std::int64_t at) const {
    prefetch_ahead<2>(weights, at);
    prefetch_ahead<2>(remainders, at);
  }
};

// The weight is the nearest bf16, and the remainder completes the bits of any fp32 value.
struct SplitBf16 : Split {
  HWY_INLINE Pair load(std::int64_t at) const {
    const WordVec high = load_words(weights + 2 * at);
    const WordVec low = load_words(remainders + 2 * at);
    return {join(hn::ShiftLeft<16>(high), hn::ShiftLeft<16>(low)), join(high_half(high), low)};
  }

  HWY_INLINE void store(std::int64_t at, Pair value, Dither /*unused*/) const {
    const WordVec even = roundable_bits(value.even);
    const WordVec odd = roundable_bits(value.odd);
    store_words(pack_high_halves(hn::Add(even, word(0x8000)), hn::Add(odd, word(0x8000))),
                weights + 2 * at);
    store_words(join_halves(hn::ShiftLeft<16>(odd), even), remainders + 2 * at);
  }

  // Both come in the high half. A weight set to zero or infinity from outside can meet a remainder
  // that would make it a NaN: it then stands alone.
  static HWY_INLINE FloatVec join(WordVec weight, WordVec remainder) {
    const auto extended = hn::ShiftRight<16>(hn::BitCast(Ints(), remainder));
    const FloatVec value = float_of(hn::Add(weight, hn::BitCast(Words(), extended)));
    return hn::IfThenElse(hn::Eq(value, value), value, float_of(weight));
  }
};

// Formats hold writable pointers; a gradient's is only ever loaded from.
template <class Storage>
HWY_INLINE Storage read_only(const std::byte* data) {
  return Storage{const_cast<std::byte*>(data)};
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
