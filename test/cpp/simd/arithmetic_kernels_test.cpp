// The shortcuts that bf16 weights allow, and values at the ends of fp32's range.
#include <doctest/doctest.h>

#include <algorithm>
#include <cfloat>

#include "test/cpp/simd/kernel_case.h"

using namespace kernels;

namespace {

constexpr double kLargestBf16 = 0x1.FEp127;

// An fp32 result, without denormals.
float flushed(double value) {
  return std::abs(value) < FLT_MIN ? 0 : static_cast<float>(value);
}

// Every combination of these weights, gradients and moments, at an even index and at an odd one.
Case combinations(const Formats& formats, const std::vector<double>& values) {
  std::vector<double> w;
  std::vector<double> g;
  std::vector<double> m;
  std::vector<double> v;
  const std::size_t kinds = values.size();
  for (std::size_t at = 0; at < 2 * kinds * kinds * kinds * kinds; ++at) {
    w.push_back(values[at / 2 % kinds]);
    g.push_back(values[at / 2 / kinds % kinds]);
    m.push_back(values[at / 2 / kinds / kinds % kinds]);
    v.push_back(std::abs(values[at / 2 / kinds / kinds / kinds]));
  }
  Case tensor(formats, std::ssize(w));
  tensor.weights = encode(w, formats.model);
  tensor.gradient = encode(g, formats.gradient);
  tensor.m = encode(m, formats.moments);
  tensor.v = encode(v, formats.moments);
  return tensor;
}

// `size` is that of the terms, which may have cancelled.
bool agrees(double found, double expected, double size) {
  if (std::isnan(expected)) return std::isnan(found);
  if (std::isinf(expected)) return found == expected;
  if (std::abs(expected) > kLargestBf16 && found == expected * INFINITY) return true;  // rounded up
  return std::abs(found - expected) <= 0x1.2p-7 * size + 2 * FLT_MIN;
}

}  // namespace

TEST_CASE("a bf16 weight's change is within 4e-4 of float64's, whatever the second moment") {
  // Each run of equal elements has one value, whose rounding errors cancel in the run's mean.
  constexpr std::int64_t kRun = 4096;
  constexpr int kValues = 256;
  std::vector<double> second;
  for (int value = 0; value < kValues; ++value) {
    const int exponent = 2 * (value * 37 % 120 - 60) + value / 128;
    second.insert(second.end(), kRun, std::ldexp(1 + value % 128 / 128.0, exponent));
  }
  Case tensor(kDefault, std::ssize(second));
  tensor.weights = tensor.gradient = filled(second.size(), 0, Format::bf16);
  tensor.m = filled(second.size(), 1, Format::bf16);
  tensor.v = encode(second, Format::bf16);
  tensor.step(simd::choose_target(""), {.lr = 1, .beta1 = 0.5, .beta2 = 0.5, .eps = 1e-14});
  const std::vector<double> found = tensor.exact_weights();
  double worst = 0;
  for (std::int64_t first = 0; first < tensor.count; first += kRun) {
    const double expected = -1 / (std::sqrt(second[first]) + 1e-14);
    for (const int parity : {0, 1}) {
      double total = 0;
      for (std::int64_t at = first + parity; at < first + kRun; at += 2) total += found[at];
      worst = std::max(worst, std::abs(2 * total / kRun / expected - 1));
    }
  }
  CHECK(worst < 4e-4 + 1e-4);  // what is left of the rounding
}

TEST_CASE("zeros, denormals, the largest values, infinities and NaNs give what plain fp32 gives") {
  const std::vector<double> values = {0, 1e-39, -1, kLargestBf16, -kLargestBf16, INFINITY, NAN};
  for (const Formats& formats : kAllFormats) {
    if (formats.model == Format::fp16) continue;
    const Case start = combinations(formats, values);
    const auto w = decode(start.weights, formats.model);
    const auto g = decode(start.gradient, formats.gradient);
    const auto m = decode(start.m, formats.moments);
    const auto v = decode(start.v, formats.moments);
    for (const ParamGroup& group : {ParamGroup{}, ParamGroup{.eps = 0}, ParamGroup{.beta1 = 0}}) {
      const simd::StepScalars s = step_scalars(group, 1, 1);
      for (const simd::Target& target : simd::supported_targets()) {
        Case tensor = start;
        tensor.step(target, group);
        const auto new_w = decode(tensor.weights, formats.model);
        const auto new_m = decode(tensor.m, formats.moments);
        const auto new_v = decode(tensor.v, formats.moments);
        std::size_t at = 0;
        for (; at < w.size(); ++at) {
          const float first = s.beta1 * flushed(m[at]) + s.gain1 * flushed(g[at]);
          const float root = s.root_gain2 * flushed(g[at]);
          const float second = s.beta2 * flushed(v[at]) + root * root;
          const float change = s.step_size * first / (std::sqrt(second) + s.eps);
          const float weight = s.decay * flushed(w[at]) - change;
          if (!agrees(new_m[at], first, std::abs(first)) || !agrees(new_v[at], second, second) ||
              !agrees(new_w[at], weight, std::abs(w[at]) + std::abs(change))) {
            break;
          }
        }
        INFO(std::string(target.name), ", formats ", &formats - kAllFormats.data(), ", eps ",
             group.eps, ", beta1 ", group.beta1);
        CHECK(at == w.size());
      }
    }
  }
}

TEST_CASE("products that underflow give the same bits with and without fused instructions") {
  const Case start = combinations(
      kDefault, {0, 0x1p-126, -0x1p-126, -0x1.1p-126, 0x1.8p-122, -0x1p-112, 0x1.4p-58, 1});
  for (const ParamGroup& group : {ParamGroup{}, ParamGroup{.beta1 = 1e-9, .beta2 = 0.5}}) {
    Case expected = start;
    expected.step(simd::choose_target(""), group);
    for (const simd::Target& target : simd::supported_targets()) {
      Case tensor = start;
      tensor.step(target, group);
      INFO(std::string(target.name));
      CHECK(tensor.arrays() == expected.arrays());
    }
  }
}

TEST_CASE("so does a second moment whose quarter underflows, where eps is too small to hide it") {
  constexpr std::int64_t kCount = 1 << 16;  // the last bit of a change seldom decides its rounding
  Case start(kDefault, kCount);
  start.weights = start.gradient = filled(kCount, 0, Format::bf16);
  start.m = filled(kCount, 0x1p-62, Format::bf16);
  start.v = filled(kCount, 0x1.8p-126, Format::bf16);
  start.steps = 10000;
  Case expected = start;
  expected.step(simd::choose_target(""), {.eps = 1e-14});
  for (const simd::Target& target : simd::supported_targets()) {
    Case tensor = start;
    tensor.step(target, {.eps = 1e-14});
    INFO(std::string(target.name));
    CHECK(tensor.weights == expected.weights);
  }
}

TEST_CASE("a decay that is finer than 16 bits is right on average") {
  constexpr std::int64_t kCount = 1 << 16;
  Case tensor(kDefault, kCount);
  tensor.weights = filled(kCount, 1.5, Format::bf16);
  tensor.gradient = tensor.m = tensor.v = filled(kCount, 0, Format::bf16);
  const simd::Target target = simd::choose_target("");
  for (int step = 0; step < 100; ++step) tensor.step(target, {.lr = 5e-5, .weight_decay = 0.1});
  CHECK(std::abs((1 - mean(tensor.exact_weights()) / 1.5) / 5e-4 - 1) < 0.05);
}
