// Sums and multiples of gradients.
#if defined(OFFSTEP_SIMD_GRADIENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_GRADIENTS_INL_H
#undef OFFSTEP_SIMD_GRADIENTS_INL_H
#else
#define OFFSTEP_SIMD_GRADIENTS_INL_H
#endif

#include "simd/norm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

// `add` takes the old sum and the gradient. The squares are taken from each line as it is stored,
// while the lines ahead are on their way from memory.
template <class Sum, class Gradient, class Add>
HWY_NOINLINE double add_to_sum(const SumSpans spans, const NoiseSource source, const Add add) {
  const Sum sum{spans.sum};
  const auto gradient = read_only<Gradient>(spans.gradient);
  Squares<Sum> squares(sum);
  for (std::int64_t block = 0; block < spans.element_count; block += kBlockElements) {
    const BlockNoise noise(source, block);
    HWY_UNROLL(1)
    for (std::int64_t line = 0; line < kBlockElements; line += kLineElements) {
      sum.prefetch(block + line + kLeadElements);
      gradient.prefetch(block + line + kLeadElements);
      for (std::int64_t pair = 0; pair < kLineElements; pair += kPairElements) {
        const std::int64_t at = block + line + pair;
        sum.store(at, add(sum.load(at), gradient.load(at)), noise.pair(line + pair).narrow);
      }
      squares.add_line(block + line);
    }
    squares.end_block();
  }
  return squares.total(spans.element_count);
}

template <class Sum, class Gradient>
double accumulate_as(const SumSpans& spans, float kept, NoiseSource noise) {
  if (kept == 0)
    return add_to_sum<Sum, Gradient>(spans, noise, [](Pair, Pair g) OFFSTEP_INLINE { return g; });
  if (kept == 1) {
    return add_to_sum<Sum, Gradient>(spans, noise,
                                     [](Pair old, Pair g) OFFSTEP_INLINE { return plus(old, g); });
  }
  return add_to_sum<Sum, Gradient>(spans, noise, [kept](Pair old, Pair g) OFFSTEP_INLINE {
    return plus(times(splat(kept), old), g);
  });
}

inline double accumulate_blocks(const SumSpans& spans, float kept, NoiseSource noise) {
  if (spans.sum_format == Format::bf16)
    return accumulate_as<PureBf16, PureBf16>(spans, kept, noise);
  switch (spans.gradient_format) {
    case Format::bf16: return accumulate_as<UnpairedFp32, UnpairedBf16>(spans, kept, noise);
    case Format::fp16: return accumulate_as<UnpairedFp32, UnpairedFp16>(spans, kept, noise);
    default: return accumulate_as<UnpairedFp32, UnpairedFp32>(spans, kept, noise);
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
  if (format == Format::bf16) return scale_pairs(PureBf16{data}, count, factor);
  if (format == Format::fp32) return scale_pairs(UnpairedFp32{{data}}, count, factor);
  for (std::byte* at = data; at < data + 2 * count; at += 2 * kLanes) {
    store_fp16s(hn::Mul(load_fp16s(at), splat(factor)), at);
  }
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
