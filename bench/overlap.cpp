// How well the pipeline overlaps, SIMULATED: on the CUDA test double, with a throttled link, and
// with timed waits for forward and backward. Only the update is real work.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <stdexcept>

#include "lib/base/numbers.h"
#include "test/cpp/support/caller.h"
#include "test/cuda_double/control.h"

namespace {

constexpr int kLayers = 64;
constexpr std::int64_t kLayerElements = std::int64_t{1} << 23;
constexpr double kModelBytes = 2.0 * kLayers * kLayerElements;
constexpr int kHeldLayers = 8;  // as the Python package holds eight buckets of gradients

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

double seconds_of(const std::function<void()>& action) {
  const double start = offstep::now_seconds();
  action();
  return offstep::now_seconds() - start;
}

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

class Model {
 public:
  Model(bool offload_gradients, bool step_in_backward) {
    offstep_config config;
    offstep_config_init(&config, sizeof config);
    config.offload_gradients = offload_gradients ? 1 : 0;
    config.step_in_backward = step_in_backward ? 1 : 0;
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
    offstep_step_options_init(&options, sizeof options);
    if (!offload_gradients && !step_in_backward) {
      options.gradients = gradients_.data();
      options.gradient_count = kLayers;
    }
  }
  ~Model() { offstep_destroy(optimizer_); }

  void step() { check(offstep_step(optimizer_, &options)); }

  void forward_and_backward(double forward_seconds, bool with_optimizer) {
    const auto layer_microseconds = static_cast<int>(forward_seconds * 1e6 / kLayers);
    for (int i = 0; i < kLayers; ++i) {
      if (with_optimizer) check(offstep_before_use(optimizer_, i));
      gpu_.stall(layer_microseconds);
    }
    for (int i = kLayers - 1; i >= 0; --i) {
      gpu_.stall(2 * layer_microseconds);
      if (!with_optimizer) continue;
      check(offstep_gradient_ready(optimizer_, i, gradients_[i], gpu_.stream()));
      if (i + kHeldLayers < kLayers)
        check(offstep_before_gradient_write(optimizer_, i + kHeldLayers));
    }
    if (with_optimizer) check(offstep_before_gradient_write(optimizer_, 0));
    gpu_.finish();
  }

  offstep_step_options options{};

 private:
  Caller gpu_{0};
  std::vector<const void*> gradients_;
  offstep_optimizer* optimizer_ = nullptr;
};

void row(const char* name, double bound, double found) {
  std::printf("%-46s %8.0f %8.0f %7.3f\n", name, bound * 1e3, found * 1e3, found / bound);
}

// Returns the time of the update alone: that of a step over a link that takes no time.
double plain_steps() {
  Model model(false, false);
  const auto step_with_link = [&](double seconds) {
    set_link(seconds);
    return seconds_of([&] { model.step(); });
  };
  step_with_link(0);
  std::printf("%-46s %8s %8s %7s\n", "plain step, against its slowest stage", "ms", "step ms",
              "ratio");
  std::vector<double> updates;
  for (const auto& [name, link] : {std::pair("  each copy takes half the update's time", 0.5),
                                   std::pair("  each copy takes the update's time", 1.0),
                                   std::pair("  each copy takes twice the update's time", 2.0)}) {
    std::vector<double> slowest(kRounds);
    std::vector<double> steps(kRounds);
    for (int round = 0; round < kRounds; ++round) {
      updates.push_back(step_with_link(0));
      slowest[round] = std::max(1.0, link) * updates.back();
      steps[round] = step_with_link(link * updates.back());
    }
    row(name, median(slowest), median(steps));
  }
  return median(updates);
}

void iteration(const char* name, double update, bool in_backward, int micro_batches) {
  Model model(true, in_backward);
  model.options.overlap = 1;
  if (!in_backward) model.options.max_grad_norm = 1;
  set_link(update);
  const auto batches = [&](bool with_optimizer) {
    for (int batch = 0; batch < micro_batches; ++batch) {
      model.forward_and_backward(1.5 * update, with_optimizer);
    }
    if (with_optimizer) model.step();
  };
  // Back to back, since each iteration pays for the step before it.
  const auto steady = [&](bool with_optimizer) {
    batches(with_optimizer);
    std::vector<double> samples(7);
    for (double& sample : samples) sample = seconds_of([&] { batches(with_optimizer); });
    return median(samples);
  };
  const double compute = steady(false);
  row(name, compute, steady(true));
}

}  // namespace

int main() {
  try {
    std::printf("SIMULATED GPU and link; %d layers of %lld bf16 parameters; medians\n\n", kLayers,
                static_cast<long long>(kLayerElements));
    const double update = plain_steps();
    std::printf("\n%-46s %8s %8s %7s\n", "iteration, against forward plus backward", "ms",
                "with ms", "ratio");
    iteration("  offload_gradients, clipping", update, false, 1);
    iteration("  the same, 3 micro-batches", update, false, 3);
    iteration("  step_in_backward", update, true, 1);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
