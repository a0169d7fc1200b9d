// Sums and multiples of gradients, and sums of their squares.
#if defined(OFFSTEP_SIMD_GRADIENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_GRADIENTS_INL_H
#undef OFFSTEP_SIMD_GRADIENTS_INL_H
#else
#define OFFSTEP_SIMD_GRADIENTS_INL_H
#endif

#include <array>
#include <cmath>

#include "simd/fp16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

template <class Sum, class Gradient>
void add_to_sum(const SumSpans spans, const float kept, const NoiseSource source) {
  const Sum sum{spans.sum};
  const auto gradient = read_only<Gradient>(spans.gradient);
  for (std::int64_t block = 0; block < spans.element_count; block += kBlockElements) {
    const BlockNoise noise(source, block);
    for (std::int64_t in_block = 0; in_block < kBlockElements; in_block += kPairElements) {
      const std::int64_t at = block + in_block;
      if (in_block % kLineElements == 0) {
        sum.prefetch(at);
        gradient.prefetch(at);
      }
      Pair total = gradient.load(at);
      if (kept != 0) {
        const Pair old = sum.load(at);
        total = {hn::Add(hn::Mul(splat(kept), old.even), total.even),
                 hn::Add(hn::Mul(splat(kept), old.odd), total.odd)};
      }
      sum.store(at, total, noise.value(in_block));
    }
  }
}

inline void accumulate_blocks(const SumSpans& spans, float kept, NoiseSource noise) {
  using Mixed = Bf16<Inputs::mixed>;
  if (spans.sum_format == Format::bf16) return add_to_sum<Mixed, Mixed>(spans, kept, noise);
  switch (spans.gradient_format) {
    case Format::bf16: return add_to_sum<Fp32, Mixed>(spans, kept, noise);
    case Format::fp16: return add_to_sum<UnpairedFp32, UnpairedFp16>(spans, kept, noise);
    default: return add_to_sum<UnpairedFp32, UnpairedFp32>(spans, kept, noise);
  }
}

template <class Values>
void scale_pairs(const Values values, std::int64_t element_count, float factor) {
  for (std::int64_t at = 0; at < element_count; at += kPairElements) {
    const Pair x = values.load(at);
    values.store(at, {hn::Mul(x.even, splat(factor)), hn::Mul(x.odd, splat(factor))},
                 {word(0), word(0)});
  }
}

inline void scale_blocks(Format format, std::byte* data, std::int64_t count, float factor) {
  if (format == Format::bf16) return scale_pairs(Bf16<Inputs::all_bf16>{data}, count, factor);
  if (format == Format::fp32) return scale_pairs(UnpairedFp32{{data}}, count, factor);
  for (std::byte* at = data; at < data + 2 * count; at += 2 * kLanes) {
    store_fp16s(hn::Mul(load_fp16s(at), splat(factor)), at);
  }
}

// For values whose squares leave fp32's range.
template <class Values>
double sum_squares_in_double(const Values values, std::int64_t element_count) {
  double total = 0;
  std::array<float, kPairElements> elements{};
  for (std::int64_t at = 0; at < element_count; at += kPairElements) {
    const Pair pair = values.load(at);
    hn::StoreInterleaved2(pair.even, pair.odd, Floats(), elements.data());
    for (const double element : elements) total += element * element;
  }
  return total;
}

// Whatever the vector width, squares go to 64 fp32 sums by element index. Each takes at most 16
// terms before it joins a float64 sum, which keeps the norm within 1e-6 of float64's.
template <class Values>
double sum_squares_of(const Values values, std::int64_t element_count) {
  constexpr std::int64_t kRunElements = 16 * kRowElements;
  constexpr std::int64_t kRowPairs = kRowElements / kPairElements;
  std::array<double, kRowElements / 2> totals{};
  WordVec any_bits = word(0);

  for (std::int64_t run = 0; run < element_count; run += kRunElements) {
    FloatVec sums[2 * kRowPairs];  // even and odd by turns
    for (FloatVec& sum : sums) sum = splat(0);
    const std::int64_t end = HWY_MIN(element_count, run + kRunElements);
    for (std::int64_t row = run; row < end; row += kRowElements) {
      values.prefetch(row);
      values.prefetch(row + kLineElements);
      HWY_UNROLL(8)
      for (std::int64_t i = 0; i < kRowPairs; ++i) {
        const Pair x = values.load(row + i * kPairElements);
        sums[2 * i] = hn::Add(sums[2 * i], hn::Mul(x.even, x.even));
        sums[2 * i + 1] = hn::Add(sums[2 * i + 1], hn::Mul(x.odd, x.odd));
        any_bits = hn::Or(any_bits, bits_of(hn::Or(x.even, x.odd)));
      }
    }
    std::array<float, kRowElements / 2> folded;
    for (std::int64_t i = 0; i < kRowPairs; ++i) {
      hn::StoreU(hn::Add(sums[2 * i], sums[2 * i + 1]), Floats(), folded.data() + i * kLanes);
    }
    for (std::size_t i = 0; i < folded.size(); ++i) totals[i] += folded[i];
  }

  double total = 0;
  for (const double part : totals) total += part;
  // Above this, the squares that were flushed to zero are too small to matter.
  constexpr double kSmallestTrusted = 1e-24;
  if (std::isfinite(total) && total >= kSmallestTrusted) return total;
  const bool all_zero = hn::AllTrue(Words(), hn::Eq(hn::ShiftLeft<1>(any_bits), word(0)));
  return all_zero ? 0 : sum_squares_in_double(values, element_count);
}

inline double sum_squares_blocks(Format format, const std::byte* data, std::int64_t count) {
  switch (format) {
    case Format::bf16: return sum_squares_of(read_only<Bf16<Inputs::mixed>>(data), count);
    case Format::fp16: return sum_squares_of(read_only<Fp16>(data), count);
    default: return sum_squares_of(read_only<Fp32>(data), count);
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
