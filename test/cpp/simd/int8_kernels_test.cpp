// 8-bit moments: the format, and that its rounding has no bias.
#include <doctest/doctest.h>

#include <algorithm>

#include "simd/int8.h"
#include "test/cpp/simd/kernel_case.h"

using namespace kernels;
using simd::Moment;

namespace {

const std::vector<Formats> kInt8Formats = {
    {WeightFormat::bf16, Format::bf16, Format::bf16, Format::int8},
    {WeightFormat::bf16_split, Format::bf16, Format::bf16, Format::int8},
    {WeightFormat::bf16_split, Format::bf16, Format::fp32, Format::int8},
    {WeightFormat::fp32, Format::fp32, Format::fp32, Format::int8},
};

Bytes packed(Moment moment, const std::vector<double>& values) {
  const Bytes halves = encode(values, Format::bf16);
  std::vector<std::uint16_t> bits(values.size());
  for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = element<std::uint16_t>(halves, i);
  Bytes bytes(simd::int8_bytes(std::ssize(values)));
  encode_int8(moment, bits, bytes.data(), bytes.data() + bits.size());
  return bytes;
}

// Starts with zero moments, fp32 weights of zero, and this gradient.
struct Int8Case : Case {
  explicit Int8Case(const std::vector<double>& given, Formats chosen = kInt8Formats.back(),
                    bool amsgrad = false)
      : Case({chosen.weights, chosen.model, chosen.gradient, Format::bf16}, std::ssize(given)) {
    formats = chosen;
    weights = filled(count, 0, formats.model);
    gradient = encode(given, formats.gradient);
    m = v = Bytes(simd::int8_bytes(count));
    if (amsgrad) peak = v;
  }

  void run(int rounds, const ParamGroup& group,
           const simd::Target& target = simd::choose_target("")) {
    for (int round = 0; round < rounds; ++round) step(target, group);
  }
  std::vector<double> first() const { return reference::decode_int8(m, count, true); }
  std::vector<double> second() const { return reference::decode_int8(v, count, false); }
};

// Each block has its own size, and elements of both signs over 2^24 below that. Some are zero.
std::vector<double> spread_out(std::size_t count, std::uint64_t seed, int largest_exponent) {
  std::mt19937_64 generator(seed);
  std::vector<double> values = decode(random(count, Format::bf16, seed), Format::bf16);
  for (std::size_t i = 0; i < count; ++i) {
    const int block = largest_exponent - static_cast<int>(i / 256 * 23 % 160);
    values[i] = i % 11 == 0 ? 0 : std::ldexp(values[i], block - static_cast<int>(generator() % 24));
  }
  return values;
}

// The mean of the elements that are not the first of their block.
double mean_of_the_rest(std::vector<double> values) {
  for (std::size_t i = 0; i < values.size(); i += 256) values[i] = 0;
  return mean(values) * 256 / 255;
}

}  // namespace

TEST_CASE("an int8 step matches float64 on every target, to a code's precision") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const Formats& formats : kInt8Formats) {
      for (const double size : {1e-9, 1.0, 1e12}) {
        INFO(std::string(target.name), ", formats ", &formats - kInt8Formats.data(), ", ", size);
        const auto values = [&](int seed, double low, double high) {
          return decode(random(777, Format::bf16, seed, low, high), Format::bf16);
        };
        Int8Case tensor(values(1, -size, size), formats, true);
        tensor.m = packed(Moment::first, values(2, -size, size));
        tensor.v = packed(Moment::second, values(3, size * size / 9, size * size));
        tensor.peak = packed(Moment::second, values(4, size * size / 9, size * size));
        const auto peak = [&] { return reference::decode_int8(tensor.peak, 777, false); };
        AdamW expected{
            tensor.exact_weights(), tensor.first(), tensor.second(), peak(), 0, 0.3, 0.8, 0.9};
        expected.step(decode(tensor.gradient, formats.gradient));
        tensor.run(1, {0.3, 0.8, 0.9}, target);
        const double precision = formats.weights == WeightFormat::bf16 ? 0x1p-7 : 1e-6;
        const double root = formats.weights == WeightFormat::bf16 ? 4e-4 : 0;
        CHECK(excess(tensor.exact_weights(), expected.w, precision + root, 3e-7) <= 1);
        CHECK(excess(tensor.first(), expected.m, 0x1p-3, size * 0x1p-14) <= 1);
        CHECK(excess(tensor.second(), expected.v, 0x1p-3, 0) <= 1);
        CHECK(excess(peak(), expected.peak, 0x1p-3, 0) <= 1);
      }
    }
  }
}

TEST_CASE("int8 gives the same bits on every target, wherever the span is cut between blocks") {
  for (const Formats& formats : kInt8Formats) {
    // Only the first span of the second takes the version of the kernel for the usual case.
    for (const Int8Case& start : {Int8Case(spread_out(4000, 1, 55), formats, true),
                                  Int8Case(spread_out(4000, 1, 5), formats)}) {
      Int8Case whole = start;
      whole.run(3, {}, simd::supported_targets().back());
      for (const simd::Target& target : simd::supported_targets()) {
        Int8Case cut = start;
        for (; cut.steps < 3; ++cut.steps) {
          cut.update(target, {}, 512, 4000 - 512);
          cut.update(target, {}, 0, 512);
        }
        INFO(std::string(target.name), ", formats ", &formats - kInt8Formats.data());
        CHECK(cut.arrays() == whole.arrays());
      }
    }
  }
}

TEST_CASE("what an int8 step stores survives being decoded and encoded") {
  Int8Case tensor(spread_out(4000, 2, 55));
  tensor.run(5, {});
  for (const Moment moment : {Moment::first, Moment::second}) {
    const Bytes& stored = moment == Moment::first ? tensor.m : tensor.v;
    const auto expected = moment == Moment::first ? tensor.first() : tensor.second();
    std::vector<std::uint16_t> bits(4000 - 300);
    decode_int8(moment, &stored[300], &stored[4001], 300 - 256, bits);
    CHECK(decode(bytes_of(bits), Format::bf16) ==
          std::vector(expected.begin() + 300, expected.end()));
    CHECK(reference::decode_int8(packed(moment, expected), 4000, moment == Moment::first) ==
          expected);
  }
}

TEST_CASE("two thousand zero gradients take an int8 second moment from 1 to 0.135") {
  Int8Case tensor(std::vector(4096, 0.0));
  tensor.v = packed(Moment::second, std::vector(4096, 1.0));
  tensor.run(2000, {});
  CHECK(std::abs(mean(tensor.second()) / std::pow(0.999, 2000) - 1) < 0.03);
}

TEST_CASE("int8 moments and updates are unbiased beside a gradient up to 10,000 times as large") {
  for (const double outlier : {1.0, 1e3, 1e4}) {
    INFO(outlier);
    std::vector<double> gradient(outlier < 1e4 ? 8192 : 65536, -0.001);  // noisier near the floor
    for (std::size_t i = 0; i < gradient.size(); i += 256) gradient[i] = 0.001 * outlier;
    Int8Case tensor(gradient);
    tensor.run(100, {.weight_decay = 0});
    CHECK(std::abs(mean_of_the_rest(tensor.first()) / -0.001 - 1) < 0.04);
    CHECK(std::abs(mean_of_the_rest(tensor.second()) / (1e-6 * (1 - std::pow(0.999, 100))) - 1) <
          0.02);
    CHECK(std::abs(mean_of_the_rest(tensor.exact_weights()) / 0.1 - 1) < 0.03);
  }
}

TEST_CASE("a first moment that is too small for its block is still right on average") {
  for (const double small : {0x1p-15, -0x1.8p-17, 0x1.4p-18}) {
    std::vector<double> gradient(8192, small);
    for (std::size_t i = 0; i < gradient.size(); i += 256) gradient[i] = 1;
    Int8Case tensor(gradient);
    std::vector<double> means(250);
    for (double& found : means) {
      tensor.run(1, {.beta1 = 1e-9});
      found = mean_of_the_rest(tensor.first());
    }
    CHECK(std::abs(mean(means) / small - 1) < 0.1);
  }
}

TEST_CASE("an int8 second moment never rounds to zero, and no update blows up") {
  for (const simd::Target& target : simd::supported_targets()) {
    const std::vector<double> gradient = spread_out(1024, 3, 55);
    Int8Case tensor(gradient);
    for (int round = 0; round < 40; ++round) {
      const std::vector<double> before = tensor.exact_weights();
      tensor.run(1, {.lr = 1, .eps = 1e-30, .weight_decay = 0}, target);
      tensor.gradient = filled(1024, 0, Format::fp32);
      REQUIRE(excess(tensor.exact_weights(), before, 0, 4) <= 1);
    }
    const std::vector<double> second = tensor.second();
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      if (gradient[i] == 0) REQUIRE((second[i] == 0 && tensor.exact_weights()[i] == 0));
      if (std::abs(gradient[i]) > 1e-15) REQUIRE(second[i] > 0);
    }
  }
}

TEST_CASE("beside a far larger gradient, no noisy element steps further than AdamW allows") {
  for (const bool is_steady : {true, false}) {
    for (const double outlier : {1e3, 3e4, 5e5, 2e6, 3e7}) {
      INFO(is_steady, ", ", outlier);
      Int8Case tensor(std::vector(8192, 0.0));
      double furthest = 0;
      for (int round = 0; round < 60; ++round) {
        auto gradient = decode(random(8192, Format::bf16, round), Format::bf16);
        for (std::size_t i = 0; i < gradient.size() && (is_steady || round == 30); i += 256)
          gradient[i] = outlier * (1 + static_cast<double>(i) / 8192);
        tensor.gradient = encode(gradient, Format::fp32);
        const std::vector<double> before = tensor.exact_weights();
        tensor.run(1, {.lr = 1, .weight_decay = 0});
        const std::vector<double> after = tensor.exact_weights();
        for (std::size_t i = 0; i < after.size(); ++i) {
          if (i % 256 != 0) furthest = std::max(furthest, std::abs(after[i] - before[i]));
        }
      }
      CHECK(furthest < 1.2);  // exact AdamW's steps are at most about 1, this early
    }
  }
}

TEST_CASE("a gradient that is not finite shows in its int8 block, and in no other") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const double bad : {double{NAN}, double{-INFINITY}}) {
      Int8Case clean(std::vector(700, 1.0));
      Int8Case tensor = clean;
      std::vector<double> gradient(700, 1.0);
      gradient[300] = bad;
      tensor.gradient = encode(gradient, Format::fp32);
      tensor.run(1, {}, target);
      CHECK(std::isnan(tensor.exact_weights()[300]));
      tensor.gradient = clean.gradient;
      tensor.run(1, {}, target);
      clean.run(2, {}, target);
      const auto found = tensor.exact_weights();
      const auto expected = clean.exact_weights();
      for (std::size_t i = 0; i < 700; ++i)
        REQUIRE((i / 256 == 1 ? std::isnan(found[i]) : found[i] == expected[i]));
    }
  }
}
