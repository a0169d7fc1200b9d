// Sums of squares. Each element goes to a sum chosen by its index, so the same values give the same
// bits in every format and at every vector width.
#if defined(OFFSTEP_SIMD_NORM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_NORM_INL_H
#undef OFFSTEP_SIMD_NORM_INL_H
#else
#define OFFSTEP_SIMD_NORM_INL_H
#endif

#include <array>
#include <numeric>
#include <type_traits>

#include "simd/fp16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// A pass over one or two arrays has fewer lines on their way than the update, so it asks for them
// this many elements sooner. That gains a tenth on Ice Lake, but loses on Zen 2.
inline constexpr std::int64_t kLeadElements = HWY_TARGET == HWY_AVX3 ? 1024 : 0;

// float64 sums of fp32 vectors, whose lanes go to the sums from `at` on.
template <std::int64_t kCount>
class DoubleSums {
 public:
  HWY_INLINE DoubleSums() {
    HWY_UNROLL(32)
    for (DoubleVec& sum : sums_) sum = hn::Zero(Doubles());
  }

  HWY_INLINE void add(FloatVec values, std::int64_t at) {
    const auto add_half = [&](auto half, std::int64_t first) OFFSTEP_INLINE {
      DoubleVec& sum = sums_[first / kDoubleLanes];
      sum = hn::Add(sum, hn::PromoteTo(Doubles(), half));
    };
#if HWY_TARGET == HWY_SCALAR
    add_half(values, at);
#else
    add_half(hn::LowerHalf(values), at);
    add_half(hn::UpperHalf(hn::Half<Floats>(), values), at + kDoubleLanes);
#endif
  }

  HWY_INLINE double total() const {
    std::array<double, kCount> lanes;
    HWY_UNROLL(32)
    for (std::int64_t at = 0; at < kCount; at += kDoubleLanes)
      hn::StoreU(sums_[at / kDoubleLanes], Doubles(), lanes.data() + at);
    return std::accumulate(lanes.begin(), lanes.end(), 0.0);
  }

 private:
  static constexpr std::int64_t kDoubleLanes = HWY_MAX(kLanes / 2, 1);
  using Doubles = hn::CappedTag<double, kDoubleLanes>;
  using DoubleVec = hn::Vec<Doubles>;
  DoubleVec sums_[kCount / kDoubleLanes];
};

template <class Values, bool kScaled = false>
double sum_squares_of(Values values, std::int64_t element_count, float scale = 1);

// Memory is faster than widening to float64, so each block is summed in fp32 first. A sum takes
// eight terms there, which keeps the norm within 1e-6 of float64's.
template <class Values, bool kScaled = false>
class Squares {
 public:
  explicit HWY_INLINE Squares(Values values, float scale = 1)
      : values_(values), scale_(scale), largest_(word(0)) {
    for (FloatVec& sum : in_block_) sum = splat(0);
  }

  HWY_INLINE void add_line(std::int64_t line) {
    HWY_UNROLL(16)
    for (std::int64_t pair = 0; pair < kLinePairs; ++pair) {
      const Pair x = load(line + pair * kPairElements);
      in_block_[2 * pair] = hn::Add(in_block_[2 * pair], hn::Mul(x.even, x.even));
      in_block_[2 * pair + 1] = hn::Add(in_block_[2 * pair + 1], hn::Mul(x.odd, x.odd));
    }
  }

  HWY_INLINE void end_block() {
    HWY_UNROLL(16)
    for (std::int64_t pair = 0; pair < kLinePairs; ++pair) {
      const Pair sums = paired({in_block_[2 * pair], in_block_[2 * pair + 1]});
      sums_.add(hn::Add(sums.even, sums.odd), pair * kLanes);
      in_block_[2 * pair] = in_block_[2 * pair + 1] = splat(0);
    }
  }

  // fp32 gives the right total for an infinity or a NaN, and for zeros and denormals alone.
  HWY_INLINE bool may_overflow() const {
    const int exponent = largest_exponent();
    return !kScaled && exponent > 60 && exponent != 128;
  }

  // Values whose squares leave fp32's range are summed again, times a power of two.
  HWY_INLINE double total(std::int64_t element_count) const {
    if constexpr (kScaled) {
      return sums_.total() / scale_ / scale_;
    } else {
      const int exponent = largest_exponent();
      const bool lost_squares_matter = exponent < -40 && exponent != -127;
      if (!may_overflow() && !lost_squares_matter) return sums_.total();
      return sum_squares_of<Values, true>(values_, element_count,
                                          exponent > 0 ? 0x1p-68F : 0x1p86F);
    }
  }

 private:
  static constexpr bool kPaired = std::is_same_v<Values, PureBf16>;
  static constexpr std::int64_t kLinePairs = kLineElements / kPairElements;

  HWY_INLINE Pair load(std::int64_t at) {
    const auto note = [&](WordVec words, std::uint32_t magnitudes) OFFSTEP_INLINE {
      largest_ = max16(largest_, hn::And(words, word(magnitudes)));
    };
    const Pair x = values_.load(at);
    if constexpr (kScaled) return times(splat(scale_), x);
    if constexpr (kPaired) {
      note(load_words(values_.data + 2 * at), 0x7FFF7FFF);
    } else {
      note(bits_of(x.even), 0x7FFF0000);
      note(bits_of(x.odd), 0x7FFF0000);
    }
    return x;
  }

  static HWY_INLINE Pair paired(Pair sums) {
    if constexpr (kPaired) return sums;
    alignas(64) std::array<std::byte, sizeof(float) * kPairElements> bytes;
    UnpairedFp32{{bytes.data()}}.store(0, sums);
    return Fp32{bytes.data()}.load(0);
  }

  HWY_INLINE int largest_exponent() const { return (largest_half(largest_) >> 7) - 127; }

  Values values_;
  float scale_;
  WordVec largest_;  // of the bf16 magnitudes
  FloatVec in_block_[2 * kLinePairs];
  DoubleSums<kLineElements / 2> sums_;
};

template <class Values, bool kScaled>
double sum_squares_of(const Values values, std::int64_t element_count, float scale) {
  Squares<Values, kScaled> squares(values, scale);
  for (std::int64_t block = 0; block < element_count; block += kBlockElements) {
    for (std::int64_t line = block; line < block + kBlockElements; line += kLineElements) {
      values.prefetch(line + kLeadElements);
      squares.add_line(line);
    }
    squares.end_block();
    if (block == 0 && squares.may_overflow()) break;  // total() will start again anyway
  }
  return squares.total(element_count);
}

inline double sum_squares_blocks(Format format, const std::byte* data, std::int64_t count) {
  switch (format) {
    case Format::bf16: return sum_squares_of(read_only<PureBf16>(data), count);
    case Format::fp16: return sum_squares_of(read_only<UnpairedFp16>(data), count);
    default: return sum_squares_of(read_only<UnpairedFp32>(data), count);
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
