// The random bits of stochastic rounding.
//
// A block draws a multiplier a and two offsets b from a scalar hash. The 16 bits for pair j are
// a * key[j] + b, with one b for the even element and one for the odd element. The offset
// makes every value exactly uniform, so rounding has no bias, and the multiplier makes any two
// values of a block uncorrelated, so errors add up as independent ones do.
#ifndef OFFSTEP_SIMD_NOISE_KEYS_H
#define OFFSTEP_SIMD_NOISE_KEYS_H

#include <array>

#include "simd/int8.h"

namespace offstep::simd {

using PairKeys = std::array<std::uint32_t, kBlockElements / 2>;

// Keys differ in their low seven bits, so that a * (key[i] - key[j]) has uniform high bits.
alignas(64) inline constexpr auto kPairKeys = [] {
  PairKeys keys{};
  for (std::uint32_t pair = 0; pair < keys.size(); ++pair) {
    keys[pair] = static_cast<std::uint32_t>(chain(0, pair) & 0xFF80) | pair;
  }
  return keys;
}();

alignas(64) inline constexpr auto kWideKeys = [] {
  PairKeys keys{};
  for (std::uint32_t pair = 0; pair < keys.size(); ++pair) keys[pair] = chain(1, pair) >> 44;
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

// The random bits for one Pair in a round of the update.
struct PairNoise {
  Dither narrow;
  // 20 bits, for int8 moments. They are new and uniform at every step, which is all that a moment
  // needs, so both elements and both moments share them.
  WordVec wide;
};

// Makes the random bits for one block, from its key and its position alone.
class BlockNoise {
 public:
  // For the block that starts `block_start` elements into the span.
  HWY_INLINE BlockNoise(NoiseSource source, std::int64_t block_start)
      : BlockNoise(chain(
            source.key,
            static_cast<std::uint64_t>(source.first_element + block_start) / kBlockElements)) {}

  // `at` counts elements from the start of the block.
  HWY_INLINE PairNoise pair(std::int64_t at) const {
    const WordVec base = multiply16(multiplier_, keys_at(kPairKeys, at));
    return {{add16(base, offset_.even), add16(base, offset_.odd)},
            hn::Xor(keys_at(kWideKeys, at), word(for_int8_ >> 44))};
  }

  // Two draws for the whole block, each independent of any one element's bits.
  HWY_INLINE WordVec byte() const { return byte_; }
  HWY_INLINE std::uint16_t spare() const { return static_cast<std::uint16_t>(for_int8_); }

 private:
  explicit HWY_INLINE BlockNoise(std::uint64_t hash)
      : multiplier_(field(hash, 0)),
        offset_{field(hash, 1), field(hash, 2)},
        byte_(word(hash >> 56)),
        for_int8_(hash * 0x9E3779B97F4A7C15) {}

  static HWY_INLINE WordVec field(std::uint64_t hash, int index) {
    return word(static_cast<std::uint16_t>(hash >> (16 * index)));
  }

  static HWY_INLINE WordVec keys_at(const PairKeys& keys, std::int64_t at) {
    return load_words(reinterpret_cast<const std::byte*>(keys.data()) + 2 * at);
  }

  WordVec multiplier_;
  Dither offset_;
  WordVec byte_;
  std::uint64_t for_int8_;
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
