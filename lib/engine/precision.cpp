#include "lib/engine/precision.h"

#include <numeric>

namespace offstep {
namespace {

using simd::WeightFormat;

WeightFormat weight_format(Format format, bool master_weights) {
  if (format == Format::fp32) return WeightFormat::fp32;
  if (format == Format::fp16) return WeightFormat::fp16_split;
  return master_weights ? WeightFormat::bf16_split : WeightFormat::bf16;
}

}  // namespace

std::int64_t Precision::bytes_per_element() const {
  return std::reduce(element_bytes.begin(), element_bytes.end());
}

Precision choose_precision(const TensorSpec& tensor, const Options& options) {
  const bool streamed = tensor.device != device::kHost || options.transfer == Transfer::stream;
  const bool summed = options.gradients == GradientMode::summed;
  const WeightFormat weights = weight_format(tensor.format, options.master_weights);
  const Format gradient = summed && weights != WeightFormat::bf16 ? Format::fp32 : tensor.format;
  const Format moments =
      tensor.format == Format::fp16 ? Format::fp32 : options.moments.value_or(tensor.format);

  PerArray<std::int64_t> bytes{};
  if (streamed) bytes[kWeights] = size_of(tensor.format);
  if (streamed || summed) bytes[kGradient] = size_of(gradient);
  if (weights == WeightFormat::bf16_split || weights == WeightFormat::fp16_split)
    bytes[kMaster] = 2;
  bytes[kExpAvg] = bytes[kExpAvgSq] = size_of(moments);
  if (tensor.amsgrad) bytes[kMaxExpAvgSq] = size_of(moments);
  return {streamed, weights, gradient, moments, bytes};
}

}  // namespace offstep
