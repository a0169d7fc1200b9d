// cuda_before.cu, on offstep.
#include <offstep/hooks.h>

#include "cuda_model.cuh"

constexpr int kMicroBatches = 2;
#define CHECK(call) ((call) == OFFSTEP_OK ? (void)0 : (puts(offstep_hooks_last_error()), exit(1)))

int main(int argc, char** argv) {
  Model model(argc, argv);
  const float before = model.loss();
  offstep_hooks* hooks;
  offstep_hooks_config config;
  offstep_hooks_config_init(&config, sizeof config);
  config.device = 0;
  CHECK(offstep_hooks_create(&config, &hooks));
  CHECK(offstep_hooks_register(hooks, "all", model.weights, PARAMS, 0.01));

  for (int step = 1; step <= STEPS; ++step) {
    for (int micro_batch = 0; micro_batch < kMicroBatches; ++micro_batch) {
      CHECK(offstep_hooks_before_gradient_write(hooks, model.gradient, PARAMS, model.stream));
      model.backward();
      CHECK(
          offstep_hooks_gradient_ready(hooks, model.weights, PARAMS, model.gradient, model.stream));
    }
    CHECK(offstep_hooks_step(hooks, 1e-2, 1.0 / (BATCH * kMicroBatches), model.stream));
  }

  printf("held-out loss %.3f -> %.3f\n", before, model.loss());
  offstep_hooks_destroy(hooks);
}
