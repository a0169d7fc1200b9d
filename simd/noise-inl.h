// The random bits of stochastic rounding.
//
// A block draws a multiplier a and six offsets b from two scalar hashes. The 16 bits for pair j
// are a * key[j] + b, with its own b for each quantity and for even and odd elements. The offset
// makes every value exactly uniform, so rounding has no bias, and the multiplier makes any two
// values of a block uncorrelated, so errors add up as independent ones do.
#ifndef OFFSTEP_SIMD_NOISE_KEYS_H
#define OFFSTEP_SIMD_NOISE_KEYS_H

#include <array>

#include "simd/kernels.h"

namespace offstep::simd {

// Keys differ in their low seven bits, so that a * (key[i] - key[j]) has uniform high bits.
alignas(64) inline constexpr auto kPairKeys = [] {
  std::array<std::uint32_t, kBlockElements / 2> keys{};
  for (std::uint32_t pair = 0; pair < keys.size(); ++pair) {
    keys[pair] = static_cast<std::uint32_t>(chain(0, pair) & 0xFF80) | pair;
  }
  return keys;
}();

}  // namespace offstep::simd
#endif

#if defined(OFFSTEP_SIMD_NOISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_NOISE_INL_H
#undef OFFSTEP_SIMD_NOISE_INL_H
#else
#define OFFSTEP_SIMD_NOISE_INL_H
#endif

#include "simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// 16 random bits in the low half of each lane.
struct Dither {
  WordVec even, odd;
};

class BlockNoise {
 public:
  // For the block that starts `block_start` elements into the span.
  HWY_INLINE BlockNoise(NoiseSource source, std::int64_t block_start)
      : BlockNoise(hash(source, block_start, 0), hash(source, block_start, 1)) {}

  // `at` counts elements from the start of the block.
  HWY_INLINE Dither value(std::int64_t at) const { return spread(value_, at); }
  HWY_INLINE Dither exp_avg(std::int64_t at) const { return spread(exp_avg_, at); }
  HWY_INLINE Dither exp_avg_sq(std::int64_t at) const { return spread(exp_avg_sq_, at); }

 private:
  HWY_INLINE BlockNoise(std::uint64_t first, std::uint64_t second)
      : multiplier_(field(first, 0)),
        value_{field(first, 1), field(first, 2)},
        exp_avg_{field(second, 0), field(second, 1)},
        exp_avg_sq_{field(second, 2), field(second, 3)} {}

  static HWY_INLINE std::uint64_t hash(NoiseSource source, std::int64_t block_start, int which) {
    const auto first_element = static_cast<std::uint64_t>(source.first_element + block_start);
    return chain(source.key, first_element / kBlockElements * 2 + which);
  }

  static HWY_INLINE WordVec field(std::uint64_t hash, int index) {
    return word(static_cast<std::uint16_t>(hash >> (16 * index)));
  }

  HWY_INLINE Dither spread(const Dither& offsets, std::int64_t at) const {
    const WordVec base = multiply16(multiplier_, hn::Load(Words(), kPairKeys.data() + (at >> 1)));
    return {add16(base, offsets.even), add16(base, offsets.odd)};
  }

  WordVec multiplier_;
  Dither value_, exp_avg_, exp_avg_sq_;
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
