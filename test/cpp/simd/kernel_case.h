// One tensor's arrays, for driving the kernels directly.
#pragma once

#include "lib/plan/hyperparameters.h"
#include "test/cpp/support/reference.h"

namespace kernels {

using namespace offstep;
using namespace reference;
using simd::WeightFormat;

struct Formats {
  WeightFormat weights;
  Format model, gradient, moments;
};

inline constexpr Formats kDefault{WeightFormat::bf16, Format::bf16, Format::bf16, Format::bf16};
inline constexpr Formats kSplit{WeightFormat::bf16_split, Format::bf16, Format::bf16, Format::fp32};
inline constexpr Formats kHalf{WeightFormat::fp16_split, Format::fp16, Format::fp16, Format::fp32};
inline const std::vector<Formats> kAllFormats = {
    kDefault,
    {WeightFormat::bf16, Format::bf16, Format::bf16, Format::fp32},
    kSplit,
    {WeightFormat::bf16_split, Format::bf16, Format::bf16, Format::bf16},
    {WeightFormat::bf16_split, Format::bf16, Format::fp32, Format::bf16},
    {WeightFormat::bf16_split, Format::bf16, Format::fp32, Format::fp32},
    kHalf,
    {WeightFormat::fp16_split, Format::fp16, Format::fp32, Format::fp32},
    {WeightFormat::fp32, Format::fp32, Format::fp32, Format::fp32},
    {WeightFormat::fp32, Format::fp32, Format::fp32, Format::bf16},
};

struct Case {
  Formats formats;
  std::int64_t count;
  Bytes weights, master, gradient, m, v, peak, ema;
  int steps = 0;

  Case(Formats formats, std::int64_t count, bool amsgrad = false)
      : formats(formats),
        count(count),
        weights(random(count, formats.model, 1)),
        gradient(random(count, formats.gradient, 2)),
        m(random(count, formats.moments, 3)),
        v(random(count, formats.moments, 4, 0.1, 1)),
        peak(random(amsgrad ? count : 0, formats.moments, 5, 0.1, 1)) {
    if (formats.weights == WeightFormat::bf16_split || formats.model == Format::fp16)
      master.resize(2 * count);
  }

  // Updates elements [first, first + length), without counting a step.
  void update(const simd::Target& target, const ParamGroup& group, std::int64_t first,
              std::int64_t length, double scale = 1) {
    const auto at = [&](Bytes& array) {
      return array.empty() ? nullptr : array.data() + first * (std::ssize(array) / count);
    };
    const auto scale_at = [&](Bytes& array) {
      return array.empty() || formats.moments != Format::int8 ? nullptr
                                                              : &array[count + first / 256];
    };
    simd::adamw(target, step_scalars(group, steps + 1, scale),
                {formats.weights,
                 formats.gradient,
                 formats.moments,
                 at(weights),
                 at(master),
                 at(gradient),
                 at(m),
                 at(v),
                 at(peak),
                 length,
                 {scale_at(m), scale_at(v), scale_at(peak)},
                 at(ema),
                 0.25F},
                {simd::noise_key(group.seed, 0, steps, 0), first});
  }

  void step(const simd::Target& target, const ParamGroup& group, double scale = 1) {
    update(target, group, 0, count, scale);
    ++steps;
  }

  std::vector<double> exact_weights() const {
    std::vector<double> values = decode(weights, formats.model);
    for (std::size_t i = 0; i < master.size() / 2; ++i) {
      const std::uint32_t high = element<std::uint16_t>(weights, i);
      const auto remainder = element<std::int16_t>(master, i);
      if (formats.model == Format::bf16) {
        values[i] = std::bit_cast<float>((high << 16) + remainder);
      } else if (remainder != 0) {
        values[i] += std::ldexp(remainder, std::max(std::ilogb(values[i]), -14) - 10 - 15);
      }
    }
    return values;
  }

  std::vector<Bytes> arrays() const { return {weights, master, m, v, peak}; }
};

// Leaves every weight as it is.
inline constexpr ParamGroup kStill{.lr = 0};

}  // namespace kernels
