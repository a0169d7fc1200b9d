// Gradients at both ends of their type's range, through every kind of collective.
#include <algorithm>
#include <cmath>

#include "test/cpp/support/world.h"

using namespace reference;

namespace {

// Every rank gives every element this value, and the norm and the moments must show the mean.
void require_mean(Trainer& trainer, double value) {
  const Format format = trainer.setup.format;
  for (int i = trainer.count() - 1; i >= 0; --i)
    OK(trainer.give(i, filled(trainer.setup.sizes[i], value, format)));
  // So that the squares fit in fp32.
  trainer.options.gradient_scale = 1e10 / value;
  trainer.options.skip_nonfinite = 1;
  OK(trainer.step());
  const double root = std::sqrt(trainer.setup.sizes[0] + trainer.setup.sizes[1]);
  CHECK(trainer.stats().grad_norm / (1e10 * root) == doctest::Approx(1).epsilon(0.005));
  const std::vector<double> moments = decode(trainer.host_state().exp_avg[0], Format::fp32);
  CHECK(std::ranges::min(moments) > 0.99e9);
  CHECK(std::ranges::max(moments) < 1.01e9);
}

Setup for_overflow(const Route& route, Mode mode, Format format) {
  return {
      .route = route, .mode = mode, .format = format, .moments = OFFSTEP_FP32, .sizes = {20001, 5}};
}

}  // namespace

TEST_SUITE_BEGIN("ranks");

TEST_CASE("the largest gradients have a finite mean, whoever applies the scale") {
  for (const Route& route : {kInPlace, kGpu}) {
    for (const auto& [format, value] :
         {std::pair(Format::fp16, 65504.0), std::pair(Format::bf16, 0x1.8p127),
          std::pair(Format::fp32, 0x1.8p127)}) {
      for (const int size : world_sizes(route)) {
        for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
          INFO(route.name, ", ", size, " ranks");
          on_ranks(for_overflow(route, mode, format), size,
                   [&, value = value](const Setup& setup, offstep_ranks& ranks) {
                     ranks.applies_scale = mode == Mode::offloaded ? 1 : 0;
                     Trainer trainer(setup);
                     require_mean(trainer, value);
                   });
        }
      }
    }
  }
}

TEST_CASE("a program whose offstep_ranks has no applies_scale gets the mean too") {
  on_ranks(for_overflow(kInPlace, Mode::offloaded, Format::fp16), 4,
           [](const Setup& setup, offstep_ranks& ranks) {
             ranks.size = offsetof(offstep_ranks, applies_scale);
             ranks.applies_scale = ranks.rank;  // beyond its end
             Trainer trainer(setup);
             require_mean(trainer, 60000);
           });
}

TEST_SUITE_END();
