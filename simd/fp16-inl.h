// fp16 gradients and weights.
#if defined(OFFSTEP_SIMD_FP16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_FP16_INL_H
#undef OFFSTEP_SIMD_FP16_INL_H
#else
#define OFFSTEP_SIMD_FP16_INL_H
#endif

#include "simd/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// An fp16 array, converted with integer operations: without F16C, Highway's own lose infinities.
struct Fp16 {
  std::byte* data;

  HWY_INLINE void prefetch(std::int64_t at) const { prefetch_ahead<2>(data, at); }

  // From the high half of each lane.
  static HWY_INLINE FloatVec widen(WordVec half) {
    const WordVec sign = hn::And(half, word(0x80000000));
    const WordVec rebias = word((127 - 15) << 23);
    const WordVec normal = hn::Add(hn::ShiftRight<3>(hn::Xor(half, sign)), rebias);
    const FloatVec value = float_of(normal);
    // A subnormal read as a normal number is half its value plus 2^-15.
    const FloatVec subnormal = hn::Sub(hn::Add(value, value), splat(0x1p-14F));
    const FloatVec special = float_of(hn::Add(normal, rebias));
    const FloatVec magnitude =
        hn::IfThenElse(hn::Lt(value, splat(0x1p-14F)), subnormal,
                       hn::IfThenElse(hn::Lt(value, splat(0x1p16F)), value, special));
    return float_of(hn::Or(bits_of(magnitude), sign));
  }

  // To the high half of each lane, rounding to nearest even.
  static HWY_INLINE WordVec narrow(FloatVec value) {
    const FloatVec magnitude = hn::Abs(value);
    const WordVec bits = bits_of(magnitude);
    const WordVec tie = hn::And(hn::ShiftRight<13>(bits), word(1));
    const WordVec normal =
        hn::ShiftRight<13>(hn::Add(hn::Sub(bits, word(((127 - 15) << 23) - 0xFFF)), tie));
    // Adding 1/2 makes the adder round at 2^-24, the step between subnormals.
    const WordVec subnormal = hn::Sub(bits_of(hn::Add(magnitude, splat(0.5F))), word(0x3F000000));
    const WordVec special = select(hn::Eq(value, value), word(0x7C00), word(0x7E00));
    const WordVec half = select(hn::Lt(magnitude, splat(0x1p-14F)), subnormal,
                                select(hn::Lt(magnitude, splat(0x1p16F)), normal, special));
    return hn::Or(hn::ShiftLeft<16>(half), hn::Xor(bits_of(value), bits));
  }

  static HWY_INLINE WordVec select(hn::Mask<Floats> mask, WordVec yes, WordVec no) {
    return hn::IfThenElse(hn::RebindMask(Words(), mask), yes, no);
  }
};

using Int16s = hn::Rebind<std::int16_t, Floats>;

HWY_INLINE hn::Vec<Ints> load_int16s(const std::byte* from) {
  return hn::PromoteTo(Ints(), hn::LoadU(Int16s(), reinterpret_cast<const std::int16_t*>(from)));
}

// From the high half of each lane.
HWY_INLINE void store_int16s(WordVec words, std::byte* to) {
  const auto narrow = hn::DemoteTo(Int16s(), hn::ShiftRight<16>(hn::BitCast(Ints(), words)));
  hn::StoreU(narrow, Int16s(), reinterpret_cast<std::int16_t*>(to));
}

// One vector of values in their own order. Storing returns them as they were rounded.
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
using Fp16s = hn::Rebind<hwy::float16_t, Floats>;

HWY_INLINE FloatVec load_fp16s(const std::byte* from) {
  return hn::PromoteTo(Floats(), hn::LoadU(Fp16s(), reinterpret_cast<const hwy::float16_t*>(from)));
}
HWY_INLINE FloatVec nearest_fp16(FloatVec value) {
  return hn::PromoteTo(Floats(), hn::DemoteTo(Fp16s(), value));
}
HWY_INLINE FloatVec store_fp16s(FloatVec value, std::byte* to) {
  const auto narrow = hn::DemoteTo(Fp16s(), value);
  hn::StoreU(narrow, Fp16s(), reinterpret_cast<hwy::float16_t*>(to));
  return hn::PromoteTo(Floats(), narrow);
}
#else
HWY_INLINE FloatVec load_fp16s(const std::byte* from) {
  return Fp16::widen(hn::ShiftLeft<16>(hn::BitCast(Words(), load_int16s(from))));
}
HWY_INLINE FloatVec nearest_fp16(FloatVec value) {
  return Fp16::widen(Fp16::narrow(value));
}
HWY_INLINE FloatVec store_fp16s(FloatVec value, std::byte* to) {
  const WordVec narrow = Fp16::narrow(value);
  store_int16s(narrow, to);
  return Fp16::widen(narrow);
}
#endif

// The arrays beside fp16 ones are fp32 and need no noise, so lanes need not be paired.
struct UnpairedFp16 : Fp16 {
  HWY_INLINE Pair load(std::int64_t at) const {
    return {load_fp16s(data + 2 * at), load_fp16s(data + 2 * (at + kLanes))};
  }
};

// Unpaired. The weight is the nearest fp16. The remainder counts in 2^-15 of the weight's last
// place, which is exact wherever the weight is a normal number.
struct SplitFp16 : Split {
  HWY_INLINE Pair load(std::int64_t at) const { return {join(at), join(at + kLanes)}; }

  HWY_INLINE void store(std::int64_t at, Pair value, Dither /*unused*/) const {
    split(at, value.even);
    split(at + kLanes, value.odd);
  }

  // The bits of the power of two that one unit of the remainder is worth.
  static HWY_INLINE WordVec unit(FloatVec weight) {
    const FloatVec binade = float_of(hn::And(bits_of(weight), word(0x7F800000)));
    return hn::Sub(bits_of(hn::Max(binade, splat(0x1p-14F))), word((10 + 15) << 23));
  }

  // After an edit, the old remainder may not suit the new weight.
  HWY_INLINE FloatVec join(std::int64_t at) const {
    const FloatVec weight = load_fp16s(weights + 2 * at);
    const FloatVec units = hn::ConvertTo(Floats(), load_int16s(remainders + 2 * at));
    const FloatVec value = hn::Add(weight, hn::Mul(units, float_of(unit(weight))));
    const auto suits = hn::Eq(bits_of(nearest_fp16(value)), bits_of(weight));
    return hn::IfThenElse(hn::RebindMask(Floats(), suits), value, weight);
  }

  HWY_INLINE void split(std::int64_t at, FloatVec value) const {
    const FloatVec weight = store_fp16s(value, weights + 2 * at);
    const FloatVec reciprocal = float_of(hn::Sub(word(0x7F000000), unit(weight)));
    const FloatVec units = hn::Mul(hn::Sub(value, weight), reciprocal);
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const FloatVec rounded = hn::Add(units, splat(0x1.8p23F));
    const FloatVec kept = hn::IfThenElseZero(hn::Lt(hn::Abs(weight), splat(0x1p16F)), rounded);
    store_int16s(hn::ShiftLeft<16>(bits_of(kept)), remainders + 2 * at);
  }
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
