// How well a step's three stages overlap, SIMULATED: on the CUDA test double, with a throttled
// link. The update is real work, at its real size, which iteration.py's is not.
#include <algorithm>
#include <cstdio>
#include <stdexcept>

#include "bench/timing.h"
#include "test/cpp/support/caller.h"
#include "test/cuda_double/control.h"
#include "tools/offload-bench/report.h"

namespace {

using offstep::bench::median;
using offstep::bench::seconds_of;

constexpr int kLayers = 64;
constexpr std::int64_t kLayerElements = std::int64_t{1} << 23;
constexpr double kModelBytes = 2.0 * kLayers * kLayerElements;

void check(offstep_status status) {
  if (status != OFFSTEP_OK) throw std::runtime_error(offstep_last_error());
}

void set_link(double seconds_for_the_model) {
  cuda_double::configure(
      {.most_delay_microseconds = 0,
       .link_bytes_per_second = seconds_for_the_model > 0 ? kModelBytes / seconds_for_the_model : 0,
       .moves_data = false});
}

constexpr int kRounds = 15;

class Model {
 public:
  Model() {
    offstep_config config;
    offstep_config_init(&config, sizeof config);
    check(offstep_create(&config, &optimizer_));
    offstep_group group;
    offstep_group_init(&group, sizeof group);
    check(offstep_set_group(optimizer_, 0, &group));
    check(offstep_set_stream(optimizer_, 0, gpu_.stream()));
    std::vector<offstep_tensor> layers(kLayers);
    for (int i = 0; i < kLayers; ++i) {
      offstep_tensor_init(&layers[i], sizeof layers[i]);
      layers[i].index = i;
      layers[i].weights = gpu_.allocate(2 * kLayerElements);
      layers[i].element_count = kLayerElements;
      layers[i].dtype = OFFSTEP_BF16;
      layers[i].device = 0;
    }
    check(offstep_add_tensors(optimizer_, layers.data(), kLayers));
    gradients_.assign(kLayers, gpu_.allocate(2 * kLayerElements));
    offstep_step_options_init(&options_, sizeof options_);
    options_.gradients = gradients_.data();
    options_.gradient_count = kLayers;
  }
  ~Model() { offstep_destroy(optimizer_); }

  void step() { check(offstep_step(optimizer_, &options_)); }

 private:
  offstep_step_options options_{};
  Caller gpu_{0};
  std::vector<const void*> gradients_;
  offstep_optimizer* optimizer_ = nullptr;
};

void row(const char* name, double bound, double found) {
  std::printf("%-46s %8.0f %8.0f %7.3f\n", name, bound * 1e3, found * 1e3, found / bound);
}

// The time of the update alone is that of a step over a link that takes no time.
void plain_steps() {
  Model model;
  const auto step_with_link = [&](double seconds) {
    set_link(seconds);
    return seconds_of([&] { model.step(); });
  };
  step_with_link(0);
  std::printf("%-46s %8s %8s %7s\n", "plain step, against its slowest stage", "ms", "step ms",
              "ratio");
  for (const auto& [name, link] : {std::pair("  each copy takes half the update's time", 0.5),
                                   std::pair("  each copy takes the update's time", 1.0),
                                   std::pair("  each copy takes twice the update's time", 2.0)}) {
    std::vector<double> slowest(kRounds);
    std::vector<double> steps(kRounds);
    for (int round = 0; round < kRounds; ++round) {
      const double update = step_with_link(0);
      slowest[round] = std::max(1.0, link) * update;
      steps[round] = step_with_link(link * update);
    }
    row(name, median(slowest), median(steps));
  }
}

}  // namespace

int main() {
  try {
    std::printf("SIMULATED GPU and link; %d layers of %lld bf16 parameters; medians\n\n", kLayers,
                static_cast<long long>(kLayerElements));
    plain_steps();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
