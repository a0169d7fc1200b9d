#include "lib/plan/running_clip.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>
#include <vector>

using namespace offstep;

namespace {

// Squares and shares that span many orders of magnitude, and have nothing to do with each other.
std::vector<NormPart> random_backward(std::mt19937_64& random, double decades) {
  std::uniform_real_distribution<double> exponent(-decades, decades);
  std::vector<NormPart> parts(1 + random() % 40);
  double shares = 0;
  for (NormPart& part : parts) {
    part = {random() % 8 == 0 ? 0 : std::pow(10, exponent(random)), std::pow(10, exponent(random))};
    shares += part.share;
  }
  for (NormPart& part : parts) part.share /= shares;
  return parts;
}

// Asks for advances on most tensors, by bounds of varying slack, and settles them as late as the
// scheduler does.
std::vector<double> scales_with_advances(const std::vector<NormPart>& parts, double limit,
                                         std::mt19937_64& random, int& advance_count) {
  RunningClip clip(limit);
  std::deque<std::pair<RunningClip::Advance, NormPart>> open;
  const auto settle_down_to = [&](std::size_t count) {
    for (; open.size() > count; open.pop_front())
      clip.settle(open.front().first, open.front().second);
  };
  std::vector<double> scales;
  for (const NormPart& part : parts) {
    settle_down_to(3);
    const double most_norm = std::sqrt(part.squares) * static_cast<double>(1 + random() % 3);
    if (const auto advance = random() % 4 != 0 ? clip.advance_for(most_norm) : std::nullopt) {
      open.emplace_back(*advance, part);
      scales.push_back(advance->scale);
      ++advance_count;
      continue;
    }
    if (clip.could_reach_cap(part)) settle_down_to(0);
    scales.push_back(clip.scale_for(part).value_or(NAN));
  }
  return scales;
}

}  // namespace

TEST_CASE("running clipping never applies more than 1.25 times the limit, whatever the history") {
  std::mt19937_64 random(1);
  int advance_count = 0;
  int capped_count = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const std::vector<NormPart> parts = random_backward(random, trial % 7);
    const double limit = std::pow(10, trial % 5 - 2);
    const std::vector<double> scales = scales_with_advances(parts, limit, random, advance_count);
    double applied = 0;
    bool are_fractions = true;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      are_fractions = are_fractions && scales[i] >= 0 && scales[i] <= 1;
      applied += scales[i] * scales[i] * parts[i].squares;
    }
    REQUIRE(are_fractions);
    REQUIRE(std::sqrt(applied) <= 1.25 * limit);
    capped_count += std::sqrt(applied) > 1.24 * limit ? 1 : 0;
  }
  CHECK(capped_count > 100);
  CHECK(advance_count > 1000);
}

TEST_CASE("a backward whose estimates all stay under the limit is not scaled at all") {
  std::mt19937_64 random(2);
  int advance_count = 0;
  const auto just_above = [](double estimate) { return estimate * (1 + 1e-9) + 2e-6; };
  for (int trial = 0; trial < 3000; ++trial) {
    const std::vector<NormPart> parts = random_backward(random, trial % 4);
    NormPart seen{0, 0};
    double largest = 0;
    double largest_of_any = 0;  // an estimate leaves out the tensors whose advances are open
    for (const NormPart& part : parts) {
      seen = {seen.squares + part.squares, seen.share + part.share};
      largest = std::max(largest, std::sqrt(seen.squares / seen.share));
      largest_of_any = std::max(largest_of_any, std::sqrt(part.squares / part.share));
    }
    INFO("trial ", trial);
    RunningClip clip(just_above(largest));
    REQUIRE(std::ranges::all_of(parts, [&](NormPart part) { return clip.scale_for(part) == 1; }));
    REQUIRE((scales_with_advances(parts, just_above(largest_of_any), random, advance_count) ==
             std::vector(parts.size(), 1.0)));
  }
  CHECK(advance_count > 1000);
}

TEST_CASE("with a history that fits, every tensor gets exact clipping's scale") {
  RunningClip clip(2);
  for (const double squares : {10, 50, 1, 39})
    CHECK(clip.scale_for({squares, squares / 100}).value_or(0) == doctest::Approx(0.2));
}

TEST_CASE("without a limit nothing is scaled, even a tensor whose share has decayed to nothing") {
  RunningClip clip(INFINITY);
  CHECK(clip.scale_for({100, 1e-320}).value_or(0) == 1);
}

TEST_CASE("a tensor that is not finite gets no scale, and nor does any after it") {
  for (const double bad : {NAN, INFINITY}) {
    RunningClip clip(1);
    CHECK(clip.scale_for({100, 0.5}).has_value());
    CHECK(!clip.advance_for(bad).has_value());
    CHECK(!clip.has_halted());
    CHECK(!clip.scale_for({bad, 0.1}).has_value());
    CHECK(!clip.advance_for(0.1).has_value());
    CHECK(!clip.scale_for({1, 0.1}).has_value());
    CHECK(clip.has_halted());
  }
}

TEST_CASE("shares move a fifth of the way to each step's, and ignore one that says nothing") {
  std::vector<NormPart> parts = {{3, 0}, {1, 0}};
  learn_shares(parts);
  CHECK(parts[0].share == 0.75);
  parts[0].squares = 0;
  learn_shares(parts);
  CHECK(parts[0].share == doctest::Approx(0.6));
  CHECK(parts[1].share == doctest::Approx(0.4));
  for (const float squares : {0.0F, NAN, INFINITY}) {
    parts[1].squares = squares;
    learn_shares(parts);
    CHECK(parts[0].share == doctest::Approx(0.6));
  }
}
