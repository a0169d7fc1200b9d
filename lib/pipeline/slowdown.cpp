#include "lib/pipeline/slowdown.h"

#include <array>

#include "lib/base/numbers.h"
#include "lib/pipeline/work.h"
#include "lib/plan/hyperparameters.h"

namespace offstep {
namespace {

double seconds_per_element_in_cache(const simd::Target& target, const Tensor& tensor) {
  constexpr std::int64_t kElements = 2048;
  // Each array has room for any type, and for int8's scales.
  alignas(64) std::array<std::array<std::byte, kElements * sizeof(float)>, kArrayCount> arrays{};
  arrays[kGradient].fill(std::byte{0x3C});  // a small, normal number in every format
  const Precision& precision = tensor.precision;
  const auto kept = [&](Array array, std::int64_t offset = 0) {
    return precision.element_bytes[array] > 0 ? arrays[array].data() + offset : nullptr;
  };
  simd::UpdateSpans spans{.weight_format = precision.weights,
                          .gradient_format = tensor.spec.format,
                          .moment_format = precision.moments,
                          .weights = arrays[kWeights].data(),
                          .master = kept(kMaster),
                          .gradient = arrays[kGradient].data(),
                          .exp_avg = kept(kExpAvg),
                          .exp_avg_sq = kept(kExpAvgSq),
                          .max_exp_avg_sq = kept(kMaxExpAvgSq),
                          .element_count = kElements,
                          .ema = kept(kEma)};
  if (precision.moments == Format::int8) {
    spans.scales = {kept(kExpAvg, kElements), kept(kExpAvgSq, kElements),
                    kept(kMaxExpAvgSq, kElements)};
  }
  const simd::StepScalars scalars = step_scalars({}, 1, 1);
  simd::adamw(target, scalars, spans, {});  // so that the timed call meets moments that are not 0
  const double start = now_seconds();
  simd::adamw(target, scalars, spans, {});
  return (now_seconds() - start) / kElements;
}

}  // namespace

double update_and_measure_slowdown(const simd::Target& target, const Piece& piece,
                                   const std::byte* staged) {
  const double start = now_seconds();
  work_on(target, piece, Work::update, staged);
  const double seconds = now_seconds() - start;
  if (piece.count < simd::kNormElements || piece.tensor->spec.external) return 0;
  const double in_cache =
      static_cast<double>(piece.count) * seconds_per_element_in_cache(target, *piece.tensor);
  return in_cache > 0 ? seconds / in_cache : 0;
}

}  // namespace offstep
