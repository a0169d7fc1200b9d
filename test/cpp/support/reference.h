// Plain scalar arithmetic in float64, which shares nothing with the kernels.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "simd/kernels.h"

namespace reference {

using offstep::simd::Format;
using Bytes = std::vector<std::byte>;

inline double fp16_value(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  double size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

// To nearest, ties to even.
inline std::uint16_t fp16_bits(double value) {
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const double size = std::abs(value);
  if (std::isnan(value)) return 0x7E00;
  if (size >= 65520) return sign | 0x7C00;
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) +
                 static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

template <class T>
T element(const Bytes& bytes, std::size_t index) {
  T value{};
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const std::byte*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

inline std::vector<double> decode(const Bytes& bytes, Format format) {
  std::vector<double> values(bytes.size() / size_of(format));
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (format == Format::fp32) {
      values[i] = element<float>(bytes, i);
    } else {
      const std::uint32_t bits = element<std::uint16_t>(bytes, i);
      values[i] = format == Format::bf16 ? std::bit_cast<float>(bits << 16) : fp16_value(bits);
    }
  }
  return values;
}

// From the manual's description: `count` codes, then a scale for each 256.
inline std::vector<double> decode_int8(const Bytes& bytes, std::size_t count, bool is_signed) {
  std::vector<double> values(bytes.empty() ? 0 : count);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const int code = element<std::uint8_t>(bytes, i);
    const int scale = element<std::uint8_t>(bytes, count + i / 256);
    const int exponent = (is_signed ? code & 127 : code) >> 3;
    const double size =
        exponent == 0 ? 0 : std::ldexp(1 + (code & 7) / 8.0, exponent + scale - 127);
    values[i] = scale == 255 ? NAN : is_signed && code > 127 ? -size : size;
  }
  return values;
}

// bf16 is truncated: this only makes inputs.
inline Bytes encode(const std::vector<double>& values, Format format) {
  if (format == Format::fp32) return bytes_of(std::vector<float>(values.begin(), values.end()));
  std::vector<std::uint16_t> halves;
  halves.reserve(values.size());
  for (const double value : values) {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    halves.push_back(format == Format::bf16 ? bits >> 16 : fp16_bits(value));
  }
  return bytes_of(halves);
}

inline Bytes filled(std::size_t count, double value, Format format) {
  return encode(std::vector(count, value), format);
}

inline Bytes random(std::size_t count, Format format, std::uint64_t seed, double low = -1,
                    double high = 1) {
  std::mt19937_64 generator(seed);
  std::vector<double> values(count);
  for (double& value : values)
    value = low + (high - low) * static_cast<double>(generator() >> 11) * 0x1p-53;
  return encode(values, format);
}

inline double mean(const std::vector<double>& values) {
  double total = 0;
  for (const double value : values) total += value;
  return total / static_cast<double>(values.size());
}

inline double norm(const std::vector<double>& values) {
  double total = 0;
  for (const double value : values) total += value * value;
  return std::sqrt(total);
}

// The largest difference, as a multiple of absolute + relative * |expected|. NaN if any is NaN.
inline double excess(const std::vector<double>& found, const std::vector<double>& expected,
                     double relative, double absolute) {
  double worst = found.size() == expected.size() ? 0 : INFINITY;
  for (std::size_t i = 0; i < found.size() && std::isfinite(worst); ++i) {
    const double error =
        std::abs(found[i] - expected[i]) / (absolute + relative * std::abs(expected[i]));
    if (!(error <= worst)) worst = error;
  }
  return worst;
}

struct AdamW {
  std::vector<double> w;
  std::vector<double> m = std::vector<double>(w.size());
  std::vector<double> v = m;
  std::vector<double> peak = {};  // empty without amsgrad
  int steps = 0;
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 1e-2;

  void step(const std::vector<double>& gradient, double scale = 1) {
    ++steps;
    const double correction1 = 1 - std::pow(beta1, steps);
    const double correction2 = 1 - std::pow(beta2, steps);
    for (std::size_t i = 0; i < w.size(); ++i) {
      const double g = gradient[i] * scale;
      m[i] = beta1 * m[i] + (1 - beta1) * g;
      v[i] = beta2 * v[i] + (1 - beta2) * g * g;
      const double second = peak.empty() ? v[i] : peak[i] = std::max(peak[i], v[i]);
      w[i] -=
          lr * (weight_decay * w[i] + m[i] / correction1 / (std::sqrt(second / correction2) + eps));
    }
  }
};

}  // namespace reference
