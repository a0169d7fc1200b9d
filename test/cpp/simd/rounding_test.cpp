// Small changes that rounding to nearest would lose, and the quality of the noise.
#include <doctest/doctest.h>

#include "test/cpp/simd/kernel_case.h"

using namespace kernels;

namespace {

constexpr std::int64_t kCount = 8192;

Case constant(double weight, double gradient, double second_moment, std::int64_t count = kCount) {
  Case tensor(kDefault, count);
  tensor.weights = filled(count, weight, Format::bf16);
  tensor.gradient = filled(count, gradient, Format::bf16);
  tensor.m = filled(count, 0, Format::bf16);
  tensor.v = filled(count, second_moment, Format::bf16);
  return tensor;
}

Case after(Case tensor, int steps, const ParamGroup& group) {
  const simd::Target target = simd::choose_target("");
  for (int step = 0; step < steps; ++step) tensor.step(target, group);
  return tensor;
}

// +1 where a value half-way between two bf16 values went up, and -1 where it went down.
std::vector<double> coin_flips(Bytes Case::*array, int step, std::uint64_t seed = 0) {
  constexpr std::int64_t kFlips = 1 << 16;
  constexpr double kHalfWay = 1 - 0x1p-9;
  Case tensor = constant(1, 0, 1, kFlips);
  tensor.m = tensor.v;
  tensor.steps = step;
  tensor.step(simd::choose_target(""), {1, kHalfWay, kHalfWay, 1e30, 1 - kHalfWay, false, seed});
  std::vector<double> flips = decode(tensor.*array, Format::bf16);
  for (double& flip : flips) flip = (flip - kHalfWay) * 0x1p9;
  return flips;
}

double correlation(const std::vector<double>& a, const std::vector<double>& b,
                   std::size_t lag = 0) {
  double total = 0;
  for (std::size_t i = lag; i < a.size(); ++i) total += a[i] * b[i - lag];
  return std::abs(total) / static_cast<double>(a.size());
}

}  // namespace

TEST_CASE("a thousand updates of 1e-5 take a weight from 1 to 0.99") {
  const Case tensor = after(constant(1, 1, 0), 1000, {.lr = 1e-5, .weight_decay = 0});
  CHECK(std::abs(mean(tensor.exact_weights()) - 0.99) < 3e-4);
}

TEST_CASE("a thousand decays of 1e-4 take a weight from 1 to 0.905") {
  const Case tensor = after(constant(1, 0, 0), 1000, {.lr = 1e-3, .weight_decay = 0.1});
  CHECK(std::abs(mean(tensor.exact_weights()) - std::pow(1 - 1e-4, 1000)) < 1e-3);
}

TEST_CASE("two thousand zero gradients take a second moment from 1 to 0.135") {
  const Case tensor = after(constant(1, 0, 1), 2000, {});
  CHECK(std::abs(mean(decode(tensor.v, Format::bf16)) - std::pow(0.999, 2000)) < 1e-3);
}

TEST_CASE("rounding is uncorrelated across elements, quantities, steps and seeds") {
  const std::vector<double> weights = coin_flips(&Case::weights, 0);
  REQUIRE(norm(weights) == 256);
  CHECK(std::abs(mean(weights)) < 0.02);
  // Pairs are independent within a block, but only the 256 blocks are of each other.
  constexpr double kLimit = 0.16;
  for (std::size_t lag = 1; lag <= 520; ++lag) REQUIRE(correlation(weights, weights, lag) < kLimit);
  CHECK(correlation(weights, coin_flips(&Case::m, 0)) < kLimit);
  CHECK(correlation(weights, coin_flips(&Case::v, 0)) < kLimit);
  CHECK(correlation(coin_flips(&Case::m, 0), coin_flips(&Case::v, 0)) < kLimit);
  CHECK(correlation(weights, coin_flips(&Case::weights, 1)) < kLimit);
  CHECK(correlation(weights, coin_flips(&Case::weights, 0, 1)) < kLimit);
}

TEST_CASE("the rounding errors of neighbours add up as independent ones do") {
  std::vector<double> block_sums;
  for (int step = 0; step < 16; ++step) {
    const std::vector<double> flips = coin_flips(&Case::weights, step);
    for (std::size_t i = 0; i < flips.size(); ++i) {
      if (i % 256 == 0) block_sums.push_back(0);
      block_sums.back() += flips[i];
    }
  }
  const double deviation = norm(block_sums) / std::sqrt(block_sums.size());
  CHECK(deviation == doctest::Approx(std::sqrt(256)).epsilon(0.25));
}
