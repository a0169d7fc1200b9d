#include <doctest/doctest.h>

#include <algorithm>
#include <cfenv>

#include "test/cpp/simd/kernel_case.h"

using namespace kernels;

TEST_CASE("every target and format matches float64") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const Formats& formats : kAllFormats) {
      for (const int variant : {0, 1, 2}) {
        INFO(std::string(target.name), ", formats ", &formats - kAllFormats.data(), ", variant ",
             variant);
        Case tensor(formats, 777, variant == 1);
        tensor.steps = 6;
        AdamW expected{decode(tensor.weights, formats.model),
                       decode(tensor.m, formats.moments),
                       decode(tensor.v, formats.moments),
                       decode(tensor.peak, formats.moments),
                       6,
                       0.3,
                       0.8,
                       0.9,
                       1e-2,
                       0.2};
        expected.step(decode(tensor.gradient, formats.gradient), variant == 2 ? -0.5 : 0.5);
        tensor.step(target, {0.3, 0.8, 0.9, 1e-2, 0.2, variant == 2}, 0.5);

        // One unit in the last place of bf16, or a few of fp32.
        const double moments = formats.moments == Format::bf16 ? 0x1p-7 : 4e-7;
        const double weights = formats.weights == WeightFormat::bf16 ? 0x1p-7 : 4e-7;
        // No change is above 0.3 here.
        const bool is_short =
            formats.weights == WeightFormat::bf16 && formats.moments == Format::bf16;
        const double absolute = is_short ? 0.3 * 4e-4 : 3e-7;
        CHECK(excess(tensor.exact_weights(), expected.w, weights, absolute) <= 1);
        CHECK(excess(decode(tensor.weights, formats.model), expected.w, 0x1p-7, absolute) <= 1);
        CHECK(excess(decode(tensor.m, formats.moments), expected.m, moments, 1e-7) <= 1);
        CHECK(excess(decode(tensor.v, formats.moments), expected.v, moments, 0) <= 1);
        CHECK(excess(decode(tensor.peak, formats.moments), expected.peak, moments, 0) <= 1);
      }
    }
  }
}

TEST_CASE("every target gives the same bits, wherever the span is cut") {
  std::mt19937 generator(7);
  for (const Formats& formats : kAllFormats) {
    for (const bool amsgrad : {false, true}) {
      const Case start(formats, 1500, amsgrad);
      Case whole = start;
      whole.step(simd::supported_targets().back(), {});
      for (const simd::Target& target : simd::supported_targets()) {
        Case cut = start;
        for (std::int64_t first = 0, length = 0; first < cut.count; first += length) {
          length = std::min<std::int64_t>(generator() % 700, cut.count - first);
          cut.update(target, {}, first, length);
        }
        INFO(std::string(target.name), ", formats ", &formats - kAllFormats.data());
        CHECK(cut.arrays() == whole.arrays());
      }
    }
  }
}

TEST_CASE("an average follows the stored weights, and changes nothing else") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const Formats& formats : kAllFormats) {
      for (const bool amsgrad : {false, true}) {
        Case plain(formats, 1500, amsgrad);
        Case tensor = plain;
        tensor.ema = random(1500, Format::fp32, 6);
        std::vector<double> expected = decode(tensor.ema, Format::fp32);
        plain.step(target, {.lr = 0.1});
        tensor.step(target, {.lr = 0.1});
        const std::vector<double> weights = decode(plain.weights, formats.model);
        for (std::size_t i = 0; i < expected.size(); ++i)
          expected[i] += (weights[i] - expected[i]) / 4;
        INFO(std::string(target.name), ", formats ", &formats - kAllFormats.data());
        CHECK(tensor.arrays() == plain.arrays());
        CHECK(excess(decode(tensor.ema, Format::fp32), expected, 0, 2e-7) <= 1);
      }
    }
  }
}

TEST_CASE("every size from 0 to 130 is updated, and nothing beyond it") {
  const simd::Target target = simd::choose_target("");
  for (const Formats& formats : kAllFormats) {
    const Case start(formats, 140, true);
    Case whole = start;
    whole.step(target, {.lr = 0.1});
    for (std::int64_t size = 0; size <= 130; ++size) {
      Case part = start;
      part.update(target, {.lr = 0.1}, 0, size);
      std::vector<Bytes> expected = start.arrays();
      for (std::size_t i = 0; i < expected.size(); ++i) {
        std::copy_n(whole.arrays()[i].begin(), expected[i].size() / 140 * size,
                    expected[i].begin());
      }
      REQUIRE(part.arrays() == expected);
    }
  }
}

TEST_CASE("an fp32 value survives being split into a bf16 weight and its remainder") {
  // Every weight, with the remainders at which rounding or a carry changes, and a random one.
  for (const simd::Target& target : simd::supported_targets()) {
    std::mt19937 generator(1);
    std::vector<std::uint16_t> high;
    std::vector<std::uint16_t> low;
    for (std::uint32_t top = 0; top < 0x10000; ++top) {
      const std::uint32_t exponent = top >> 7 & 0xFF;
      if (exponent == 0 || exponent == 0xFF) continue;  // flushed to zero, or not finite
      for (const std::uint32_t bottom : {0U, 1U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU,
                                         static_cast<std::uint32_t>(generator() & 0xFFFF)}) {
        high.push_back(((top << 16 | bottom) + 0x8000) >> 16);
        low.push_back(bottom);
      }
    }
    Case tensor(kSplit, std::ssize(high));
    tensor.weights = bytes_of(high);
    tensor.master = bytes_of(low);
    tensor.step(target, kStill);
    CHECK(tensor.weights == bytes_of(high));
    CHECK(tensor.master == bytes_of(low));
  }
}

TEST_CASE("a weight set to zero or infinity is not turned into NaN by its old remainder") {
  for (const simd::Target& target : simd::supported_targets()) {
    Case tensor(kSplit, 4);
    tensor.weights = encode({0.0, -0.0, INFINITY, -INFINITY}, Format::bf16);
    tensor.master = bytes_of(std::vector<std::int16_t>{-5, -5, 5, 5});
    tensor.step(target, kStill);
    CHECK(decode(tensor.weights, Format::bf16) == std::vector<double>{0, 0, INFINITY, -INFINITY});
  }
}

TEST_CASE("every fp16 value is read exactly, and results are rounded to nearest even") {
  std::vector<std::uint16_t> finite;
  for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
    if ((bits & 0x7C00) != 0x7C00) finite.push_back(bits);
  }
  for (const simd::Target& target : simd::supported_targets()) {
    // Decay alone multiplies exactly. These factors make ties, subnormals and overflows.
    for (const double factor : {1.0, 0.5, 0.75, -1.5, 1 - 0x1p-12}) {
      Case tensor(kHalf, std::ssize(finite));
      tensor.weights = bytes_of(finite);
      tensor.gradient = filled(finite.size(), 0, Format::fp16);
      tensor.m = filled(finite.size(), 0, Format::fp32);
      std::vector<double> expected = decode(tensor.weights, Format::fp16);
      for (double& value : expected) value *= factor;
      tensor.step(target, {.lr = 1, .weight_decay = 1 - factor});
      CHECK(tensor.weights == encode(expected, Format::fp16));
      for (double& value : expected) {
        if (std::abs(value) >= 65520) value *= INFINITY;
      }
      CHECK(tensor.exact_weights() == expected);
      const std::vector<Bytes> stored = tensor.arrays();
      tensor.step(target, kStill);
      CHECK(tensor.exact_weights() == expected);
      CHECK(tensor.master == stored[1]);
    }
  }
}

TEST_CASE("an old remainder never changes an edited fp16 weight") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const int remainder : {-32768, -16384, -9000, 16384}) {
      Case tensor(kHalf, 5);
      const Bytes edited = tensor.weights = encode({0, 1, -1.001, 65504, INFINITY}, Format::fp16);
      tensor.master = bytes_of(std::vector<std::int16_t>(5, remainder));
      tensor.step(target, kStill);
      CHECK(tensor.weights == edited);
    }
  }
}

TEST_CASE("NaN stays NaN whatever its payload, and infinity stays infinite") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const Formats& formats : kAllFormats) {
      INFO(std::string(target.name), ", formats ", &formats - kAllFormats.data());
      const auto is_nan = [](double value) { return std::isnan(value); };
      for (const auto poisoned : {&Case::gradient, &Case::m}) {
        Case tensor(formats, 600);
        std::ranges::fill(tensor.*poisoned, std::byte{0xFF});
        tensor.step(target, {});
        CHECK(std::ranges::all_of(decode(tensor.weights, formats.model), is_nan));
        CHECK(std::ranges::all_of(decode(tensor.m, formats.moments), is_nan));
      }
      Case tensor(formats, 600);
      tensor.weights = filled(600, -INFINITY, formats.model);
      tensor.step(target, {});
      CHECK(tensor.weights == filled(600, -INFINITY, formats.model));
    }
  }
}

TEST_CASE("denormal moments are flushed, and the caller's floating-point mode is kept") {
  Case tensor(kDefault, 300);
  tensor.gradient = filled(300, 0, Format::bf16);
  tensor.m = tensor.v = filled(300, 1e-39, Format::bf16);
  Case usual = tensor;
  usual.step(simd::choose_target(""), {});

  std::fesetround(FE_UPWARD);
  simd::sum_squares(simd::choose_target(""), Format::bf16, tensor.weights.data(), 300);
  const int rounding = std::fegetround();
  std::fesetround(FE_TONEAREST);
  volatile float denormal = 1e-39F;
  CHECK(rounding == FE_UPWARD);
  CHECK(std::bit_cast<std::uint32_t>(denormal * 2) != 0);
  CHECK(usual.m == filled(300, 0, Format::bf16));
  CHECK(usual.v == filled(300, 0, Format::bf16));
}

TEST_CASE("the norm matches float64 at every magnitude, with the same bits on every target") {
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32}) {
    for (const double size : {1e-30, 1e-18, 1e-6, 1.0, 6e4, 1e30}) {
      if (format == Format::fp16 && (size < 1e-6 || size > 6e4)) continue;
      // Equal values make rounding errors add up rather than cancel.
      for (const Bytes& values :
           {random(8192, format, 1, -size, size), random(8001, format, 2, 0, size),
            filled(8192, size * 0.7, format), filled(8192, size * 0.33, format)}) {
        const std::int64_t count = std::ssize(values) / size_of(format);
        const double first = sum_squares(simd::choose_target(""), format, values.data(), count);
        CHECK(std::abs(std::sqrt(first) / norm(decode(values, format)) - 1) < 1e-6);
        for (const simd::Target& target : simd::supported_targets()) {
          CHECK(sum_squares(target, format, values.data(), count) == first);
        }
      }
    }
  }
}

TEST_CASE("one value that is not finite shows in the norm, wherever it is") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const Format format : {Format::bf16, Format::fp16, Format::fp32}) {
      CHECK(sum_squares(target, format, filled(300, -0.0, format).data(), 300) == 0);
      for (std::size_t at = 0; at < 300; ++at) {
        std::vector<double> values(300);
        values[at] = at % 3 == 0 ? NAN : -INFINITY;
        REQUIRE(!std::isfinite(sum_squares(target, format, encode(values, format).data(), 300)));
      }
    }
  }
}

TEST_CASE("sums match float64, with the same bits on every target") {
  for (const auto& formats :
       {std::pair(Format::bf16, Format::bf16), std::pair(Format::fp32, Format::bf16),
        std::pair(Format::fp32, Format::fp16), std::pair(Format::fp32, Format::fp32)}) {
    const Bytes gradient = random(700, formats.second, 1);
    const auto add = [&](const simd::Target& target, Bytes sum, float kept) {
      accumulate(target, {formats.first, formats.second, sum.data(), gradient.data(), 700}, kept,
                 {});
      return sum;
    };
    const Bytes old = random(700, formats.first, 2);
    std::vector<double> expected = decode(gradient, formats.second);
    const Bytes fresh = add(simd::choose_target(""), filled(700, NAN, formats.first), 0);
    CHECK(decode(fresh, formats.first) == expected);

    const std::vector<double> before = decode(old, formats.first);
    for (std::size_t i = 0; i < expected.size(); ++i) expected[i] += before[i] / 2;
    const Bytes sum = add(simd::choose_target(""), old, 0.5);
    CHECK(excess(decode(sum, formats.first), expected,
                 formats.first == Format::bf16 ? 0x1p-7 : 1e-7, 1e-30) <= 1);
    for (const simd::Target& target : simd::supported_targets())
      CHECK(add(target, old, 0.5) == sum);
  }
}

TEST_CASE("adding to a sum gives the very squares that a norm of the new sum does") {
  std::mt19937 generator(3);
  for (const auto& [wide, narrow] :
       {std::pair(Format::bf16, Format::bf16), std::pair(Format::fp32, Format::bf16),
        std::pair(Format::fp32, Format::fp16)}) {
    for (const double size : {1e-30, 1.0, 1e30}) {
      for (const float kept : {0.0F, 0.5F, 1.0F}) {
        const auto count = static_cast<std::int64_t>(300 + generator() % 2000);
        const Bytes gradient = random(count, narrow, 1, 0, std::min(size, 1.0));
        for (const simd::Target& target : simd::supported_targets()) {
          for (const std::int64_t first : {0, 77}) {
            Bytes sum = random(count, wide, 2, -size, size);
            const double squares = accumulate(
                target, {wide, narrow, sum.data(), gradient.data(), count}, kept, {5, first});
            CHECK(squares == sum_squares(simd::choose_target(""), wide, sum.data(), count));
          }
        }
      }
    }
  }
}

TEST_CASE("the same values have the same norm in every format") {
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const double size : {1e-30, 1.0, 1e30}) {
      if (format == Format::fp16 && size != 1) continue;
      const Bytes narrow = random(3000, format, 1, -size, size);
      const Bytes wide = encode(decode(narrow, format), Format::fp32);
      for (const simd::Target& target : simd::supported_targets()) {
        CHECK(sum_squares(target, format, narrow.data(), 3000) ==
              sum_squares(target, Format::fp32, wide.data(), 3000));
      }
    }
  }
}

TEST_CASE("one huge value is in the norm, wherever it is") {
  for (const simd::Target& target : simd::supported_targets()) {
    for (const std::size_t at : {0, 255, 256, 1023}) {
      std::vector values(1024, 1.0);
      values[at] = -0x1p127;
      CHECK(sum_squares(target, Format::bf16, encode(values, Format::bf16).data(), 1024) ==
            0x1p254);
    }
  }
}

TEST_CASE("scaling rounds to nearest on every target, and keeps fp16's subnormals") {
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32}) {
    const float factor = format == Format::fp16 ? 682.0F / 2048 : 0.25F;
    for (const double size : {1e-6, 1.0, 65504.0}) {
      const Bytes values = random(700, format, 1, -size, size);
      std::vector<double> expected = decode(values, format);
      for (double& value : expected) value *= factor;
      for (const simd::Target& target : simd::supported_targets()) {
        Bytes scaled = values;
        simd::scale(target, format, scaled.data(), 700, factor);
        CHECK(scaled == encode(expected, format));
      }
    }
  }
}

TEST_CASE("the roof leaves every array as it was") {
  for (const simd::Target& target : simd::supported_targets()) {
    Case tensor(kSplit, 1000);
    const std::vector<Bytes> before = tensor.arrays();
    target.roof({kSplit.weights, kSplit.gradient, kSplit.moments, tensor.weights.data(),
                 tensor.master.data(), tensor.gradient.data(), tensor.m.data(), tensor.v.data(),
                 nullptr, tensor.count},
                256);
    CHECK(tensor.arrays() == before);
  }
}

TEST_CASE("a far copy is a copy, at any alignment and length") {
  const Bytes from = random(200, Format::fp32, 1);
  for (const simd::Target& target : simd::supported_targets()) {
    for (std::size_t offset = 0; offset < 70; offset += 2) {
      Bytes found(800);
      Bytes expected(800);
      std::copy_n(&from[2], offset * 9, &expected[offset]);
      target.copy_far(&found[offset], &from[2], offset * 9);
      REQUIRE(found == expected);
    }
  }
}

TEST_CASE("a cap picks the best target no wider than itself, and a wrong name is refused") {
  for (const simd::Target& target : simd::supported_targets()) {
    CHECK(simd::choose_target(target.name).name == target.name);
  }
  CHECK(simd::choose_target("BASELINE").name == "baseline");
  CHECK_THROWS_WITH(simd::choose_target("mmx"), doctest::Contains("\"mmx\" is not one of"));
}
