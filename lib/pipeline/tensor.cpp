#include "lib/pipeline/tensor.h"

#include <numeric>

namespace offstep {

const std::byte* Piece::incoming_gradient() const {
  const std::byte* whole = tensor->pass.gradient;
  return whole != nullptr ? whole + tensor->spec.caller_offset(first) : reduced;
}

std::byte* Piece::caller_weights() const {
  return tensor->spec.weights + tensor->spec.caller_offset(first);
}

std::int64_t Piece::bytes() const {
  return count * size_of(tensor->spec.format);
}

std::byte* Piece::host(Array array) const {
  std::byte* start = tensor->arrays[array];
  return start != nullptr ? start + first * tensor->precision.element_bytes[array] : nullptr;
}

std::byte* Piece::scales(Array array) const {
  if (!tensor->precision.has_scales(array)) return nullptr;
  return tensor->arrays[array] + tensor->spec.element_count + first / simd::kBlockElements;
}

simd::UpdateSpans Piece::spans() const {
  const Precision& precision = tensor->precision;
  const std::byte* kept = host(kGradient);
  return {.weight_format = precision.weights,
          .gradient_format = kept != nullptr ? precision.gradient : tensor->spec.format,
          .moment_format = precision.moments,
          .weights = tensor->has_array(kWeights) ? host(kWeights) : caller_weights(),
          .master = host(kMaster),
          .gradient = kept != nullptr ? kept : incoming_gradient(),
          .exp_avg = host(kExpAvg),
          .exp_avg_sq = host(kExpAvgSq),
          .max_exp_avg_sq = host(kMaxExpAvgSq),
          .element_count = count,
          .scales = {scales(kExpAvg), scales(kExpAvgSq), scales(kMaxExpAvgSq)},
          .ema = host(kEma),
          .ema_gain = precision.ema_gain};
}

double Tensor::own_squares() const {
  return has_values() ? std::accumulate(block_squares.begin(), block_squares.end(), 0.0) : 0;
}

double Tensor::scaled_squares() const {
  return has_values() ? gradient_scale() * gradient_scale() * squares : 0;
}

}  // namespace offstep
