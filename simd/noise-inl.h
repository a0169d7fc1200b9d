// The random bits of stochastic rounding.
//
// A block draws a multiplier a and six offsets b from two scalar hashes. The 16 bits for pair j
// are a * key[j] + b, with its own b for each quantity and for even and odd elements. The offset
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

// The random bits that round both moments of one Pair.
struct MomentNoise {
  Dither first, second;
  // 20 bits, for int8 moments. They are new and uniform at every step, which is all that a moment
  // needs, so both elements and both moments share them.
  WordVec wide;
};

// Makes the random bits for one block, from its key and its position alone.
class BlockNoise {
 public:
  // For the block that starts `block_start` elements into the span.
  HWY_INLINE BlockNoise(NoiseSource source, std::int64_t block_start)
      : BlockNoise(hash(source, block_start, 0), hash(source, block_start, 1)) {}

  // `at` counts elements from the start of the block.
  HWY_INLINE Dither value(std::int64_t at) const { return spread(base_at(at), value_); }

  // All at once, since after a store the compiler would load and multiply the keys again.
  HWY_INLINE MomentNoise moments(std::int64_t at) const {
    const WordVec base = base_at(at);
    return {spread(base, {field(moments_, 0), field(moments_, 1)}),
            spread(base, {field(moments_, 2), field(moments_, 3)}),
            hn::Xor(keys_at(kWideKeys, at), word(moments_ >> 44))};
  }

  // One draw for the whole block, apart from the wide one.
  HWY_INLINE std::uint16_t spare() const { return static_cast<std::uint16_t>(moments_); }

 private:
  HWY_INLINE BlockNoise(std::uint64_t first, std::uint64_t second)
      : multiplier_(field(first, 0)), value_{field(first, 1), field(first, 2)}, moments_(second) {}

  static HWY_INLINE std::uint64_t hash(NoiseSource source, std::int64_t block_start, int which) {
    const auto first_element = static_cast<std::uint64_t>(source.first_element + block_start);
    return chain(source.key, first_element / kBlockElements * 2 + which);
  }

  static HWY_INLINE WordVec field(std::uint64_t hash, int index) {
    return word(static_cast<std::uint16_t>(hash >> (16 * index)));
  }

  static HWY_INLINE WordVec keys_at(const PairKeys& keys, std::int64_t at) {
    return load_words(reinterpret_cast<const std::byte*>(keys.data()) + 2 * at);
  }

  HWY_INLINE WordVec base_at(std::int64_t at) const {
    return multiply16(multiplier_, keys_at(kPairKeys, at));
  }

  static HWY_INLINE Dither spread(WordVec base, const Dither& offset) {
    return {add16(base, offset.even), add16(base, offset.odd)};
  }

  WordVec multiplier_;
  Dither value_;
  std::uint64_t moments_;
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
