#include "lib/pipeline/tensor.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "lib/base/numbers.h"

namespace offstep {
namespace {

void clear(const Piece& piece, Array array) {
  if (std::byte* data = piece.host(array)) {
    std::memset(data, 0, piece.count * piece.tensor->precision.element_bytes[array]);
  }
  if (std::byte* scales = piece.scales(array)) {
    std::memset(scales, 0, divide_up(piece.count, simd::kBlockElements));
  }
}

simd::NoiseSource noise_of(const Piece& piece) {
  return {piece.tensor->pass.noise_key, piece.tensor->spec.first_element + piece.first};
}

// The host's array if the tensor has one, or else the caller's own.
const std::byte* gradient_of(const Piece& piece) {
  const std::byte* kept = piece.host(kGradient);
  return kept != nullptr ? kept : piece.incoming_gradient();
}

void measure(const simd::Target& target, const Piece& piece) {
  Tensor& tensor = *piece.tensor;
  const Format format = tensor.precision.gradient;
  for (std::int64_t at = 0; at < piece.count; at += simd::kNormElements) {
    tensor.block_squares[(piece.first + at) / simd::kNormElements] =
        simd::sum_squares(target, format, gradient_of(piece) + at * size_of(format),
                          std::min(simd::kNormElements, piece.count - at));
  }
}

void accumulate(const simd::Target& target, const Piece& piece, const std::byte* staged) {
  const Tensor& tensor = *piece.tensor;
  simd::accumulate(target,
                   {tensor.precision.gradient, tensor.spec.format, piece.host(kGradient),
                    staged != nullptr ? staged : piece.incoming_gradient(), piece.count},
                   tensor.pass.kept, noise_of(piece));
}

void update(const simd::Target& target, const Piece& piece) {
  const PassPlan& pass = piece.tensor->pass;
  if (pass.zero_gradient) clear(piece, kGradient);
  simd::adamw(target, pass.scalars, piece.spans(), noise_of(piece));
}

}  // namespace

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
  return {.weight_format = precision.weights,
          .gradient_format = precision.gradient,
          .moment_format = precision.moments,
          .weights = precision.streamed ? host(kWeights) : caller_weights(),
          .master = host(kMaster),
          .gradient = gradient_of(*this),
          .exp_avg = host(kExpAvg),
          .exp_avg_sq = host(kExpAvgSq),
          .max_exp_avg_sq = host(kMaxExpAvgSq),
          .element_count = count,
          .scales = {scales(kExpAvg), scales(kExpAvgSq), scales(kMaxExpAvgSq)}};
}

double Tensor::own_squares() const {
  return has_values() ? std::accumulate(block_squares.begin(), block_squares.end(), 0.0) : 0;
}

double Tensor::scaled_squares() const {
  return has_values() ? gradient_scale() * gradient_scale() * squares : 0;
}

void work_on(const simd::Target& target, const Piece& piece, const std::byte* staged) {
  const PassPlan& pass = piece.tensor->pass;
  switch (pass.work) {
    case Work::first_touch:
      for (std::size_t array = 0; array < kArrayCount; ++array) clear(piece, Array{array});
      break;
    case Work::measure: break;
    case Work::accumulate: accumulate(target, piece, staged); break;
    case Work::update: update(target, piece); break;
  }
  // The norm is taken last, while the piece is still in the cache.
  if (pass.measure) measure(target, piece);
}

}  // namespace offstep
