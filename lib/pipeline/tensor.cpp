#include "lib/pipeline/tensor.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "lib/base/numbers.h"

namespace offstep {
namespace {

void clear(const Piece& piece, Array array) {
  const Tensor& tensor = *piece.tensor;
  if (std::byte* data = tensor.host(array, piece.first)) {
    std::memset(data, 0, piece.count * tensor.precision.element_bytes[array]);
  }
  if (std::byte* scales = tensor.scale(array, piece.first)) {
    std::memset(scales, 0, divide_up(piece.count, simd::kBlockElements));
  }
}

simd::NoiseSource noise_of(const Piece& piece) {
  return {piece.tensor->orders.noise_key, piece.tensor->spec.first_element + piece.first};
}

// The host's array if the tensor has one, or else the caller's own.
const std::byte* gradient_of(const Piece& piece) {
  const Tensor& tensor = *piece.tensor;
  const std::byte* kept = tensor.host(kGradient, piece.first);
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
  const Orders& orders = tensor.orders;
  simd::accumulate(
      target,
      {tensor.precision.gradient, tensor.spec.format, tensor.host(kGradient, piece.first),
       staged != nullptr ? staged : piece.incoming_gradient(), piece.count},
      orders.kept, noise_of(piece));
}

void update(const simd::Target& target, const Piece& piece) {
  const Orders& orders = piece.tensor->orders;
  if (orders.zero_gradient) clear(piece, kGradient);
  simd::adamw(target, orders.scalars, piece.spans(), noise_of(piece));
}

}  // namespace

const std::byte* Piece::incoming_gradient() const {
  const std::byte* whole = tensor->orders.gradient;
  return whole != nullptr ? whole + tensor->spec.caller_offset(first) : reduced;
}

std::byte* Piece::caller_weights() const {
  return tensor->spec.weights + tensor->spec.caller_offset(first);
}

simd::UpdateSpans Piece::spans() const {
  const Precision& precision = tensor->precision;
  return {.weight_format = precision.weights,
          .gradient_format = precision.gradient,
          .moment_format = precision.moments,
          .weights = precision.streamed ? tensor->host(kWeights, first) : caller_weights(),
          .master = tensor->host(kMaster, first),
          .gradient = gradient_of(*this),
          .exp_avg = tensor->host(kExpAvg, first),
          .exp_avg_sq = tensor->host(kExpAvgSq, first),
          .max_exp_avg_sq = tensor->host(kMaxExpAvgSq, first),
          .element_count = count,
          .scales = {tensor->scale(kExpAvg, first), tensor->scale(kExpAvgSq, first),
                     tensor->scale(kMaxExpAvgSq, first)}};
}

double Tensor::own_squares() const {
  return has_values() ? std::accumulate(block_squares.begin(), block_squares.end(), 0.0) : 0;
}

double Tensor::scaled_squares() const {
  return has_values() ? gradient_scale() * gradient_scale() * squares : 0;
}

std::byte* Tensor::host(Array array, std::int64_t element) const {
  std::byte* start = arrays[array];
  return start != nullptr ? start + element * precision.element_bytes[array] : nullptr;
}

std::byte* Tensor::scale(Array array, std::int64_t element) const {
  if (!precision.has_scales(array)) return nullptr;
  return host(array, spec.element_count) + element / simd::kBlockElements;
}

void work_on(const simd::Target& target, const Piece& piece, const std::byte* staged) {
  const Orders& orders = piece.tensor->orders;
  switch (orders.work) {
    case Work::touch:
      for (std::size_t array = 0; array < kArrayCount; ++array) clear(piece, Array{array});
      break;
    case Work::measure: break;
    case Work::accumulate: accumulate(target, piece, staged); break;
    case Work::update: update(target, piece); break;
  }
  // Last, while the piece is still in the cache.
  if (orders.measure) measure(target, piece);
}

}  // namespace offstep
