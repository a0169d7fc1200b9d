// The random bits of stochastic rounding.
//
// A block draws an offset and a window into a table of random keys, from one scalar hash. An
// element's 16 bits are its key in that window plus the offset. The offset makes every value
// exactly uniform, so rounding has no bias. The keys leave a block's values uncorrelated, so errors
// add up as independent ones do, and the windows keep any two elements from always rounding alike.
#ifndef OFFSTEP_SIMD_NOISE_KEYS_H
#define OFFSTEP_SIMD_NOISE_KEYS_H

#include <array>

#include "simd/int8.h"

namespace offstep::simd {

inline constexpr std::size_t kWindows = 64;
inline constexpr std::size_t kWindowSpacing = 16;  // a cache line of keys

template <std::size_t kCount, int kBits>
constexpr std::array<std::uint32_t, kCount> random_keys() {
  std::array<std::uint32_t, kCount> keys{};
  for (std::size_t at = 0; at < kCount; ++at) keys[at] = chain(kBits, at) >> (64 - kBits);
  return keys;
}

// A window has the keys of a block's even elements, and then those of its odd ones.
alignas(64) inline constexpr auto kNarrowKeys =
    random_keys<kWindows * kWindowSpacing + kBlockElements, 16>();
alignas(64) inline constexpr auto kWideKeys = random_keys<kBlockElements / 2, 20>();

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
      : hash_(chain(source.key, static_cast<std::uint64_t>(source.first_element + block_start) /
                                    kBlockElements)),
        window_(&kNarrowKeys[(hash_ >> 38) % kWindows * kWindowSpacing]),
        offset_(word(hash_ & 0xFFFF)) {}

  // `at` counts elements from the start of the block.
  HWY_INLINE PairNoise pair(std::int64_t at) const {
    return {{add16(keys_at(window_, at), offset_),
             add16(keys_at(window_, kBlockElements + at), offset_)},
            hn::Xor(keys_at(kWideKeys.data(), at), word(hash_ >> 44))};
  }

  // For the whole block, and independent of the bits above.
  HWY_INLINE WordVec byte() const { return word(hash_ >> 16 & 0xFF); }
  // For the whole block, and independent of the wide bits.
  HWY_INLINE std::uint16_t spare() const { return static_cast<std::uint16_t>(hash_); }

 private:
  static HWY_INLINE WordVec keys_at(const std::uint32_t* keys, std::int64_t at) {
    return load_words(reinterpret_cast<const std::byte*>(keys) + 2 * at);
  }

  std::uint64_t hash_;
  const std::uint32_t* window_;
  WordVec offset_;
};

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
