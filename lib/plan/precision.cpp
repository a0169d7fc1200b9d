#include "lib/plan/precision.h"

#include "simd/int8.h"

namespace offstep {
namespace {

using simd::WeightFormat;

WeightFormat weight_format(Format format, bool master_weights) {
  if (format == Format::fp32) return WeightFormat::fp32;
  if (format == Format::fp16) return WeightFormat::fp16_split;
  return master_weights ? WeightFormat::bf16_split : WeightFormat::bf16;
}

}  // namespace

bool Precision::has_scales(std::size_t array) const {
  return moments == Format::int8 && array >= kExpAvg && element_bytes[array] > 0;
}

std::int64_t Precision::array_bytes(std::size_t array, std::int64_t element_count) const {
  return has_scales(array) ? simd::int8_bytes(element_count) : element_bytes[array] * element_count;
}

std::int64_t Precision::bytes_for(std::int64_t element_count) const {
  std::int64_t bytes = 0;
  for (std::size_t array = 0; array < kArrayCount; ++array)
    bytes += array_bytes(array, element_count);
  return bytes;
}

Precision choose_precision(const TensorSpec& tensor, const Options& options) {
  const bool streamed = tensor.device != kHost || options.transfer == Transfer::stream;
  const GradientModeTraits& mode = options.mode();
  const bool summed = mode.arrives_in_backward;
  // A gradient that is stepped as it arrives needs no array. Sums get theirs when they are made.
  const bool passes_through =
      mode.steps_on_arrival && !tensor.in_small_model && tensor.element_count >= kSmallElements;
  const WeightFormat weights = weight_format(tensor.format, options.master_weights);
  const Format gradient = summed && weights != WeightFormat::bf16 ? Format::fp32 : tensor.format;
  const Format moments =
      tensor.format == Format::fp16 ? Format::fp32 : options.moments.value_or(tensor.format);

  PerArray<std::int64_t> bytes{};
  if (tensor.external) {
    const bool is_measured_here = streamed && tensor.device == kHost && !summed;
    if (mode.sums_on_host || tensor.sliced || is_measured_here)
      bytes[kGradient] = size_of(gradient);
    return {streamed, weights, gradient, moments, bytes};
  }
  if (streamed && !tensor.paged) bytes[kWeights] = size_of(tensor.format);
  if ((streamed && !passes_through) || mode.sums_on_host) bytes[kGradient] = size_of(gradient);
  if (weights == WeightFormat::bf16_split || weights == WeightFormat::fp16_split)
    bytes[kMaster] = 2;
  if (options.ema_decay > 0) bytes[kEma] = sizeof(float);
  bytes[kExpAvg] = bytes[kExpAvgSq] = size_of(moments);
  if (tensor.amsgrad) bytes[kMaxExpAvgSq] = size_of(moments);
  return {streamed, weights, gradient, moments, bytes, static_cast<float>(1 - options.ema_decay)};
}

}  // namespace offstep
