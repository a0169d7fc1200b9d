/* hooks_before.c, on offstep. */
#include <offstep/hooks.h>

#include "tiny_model.h"

enum { MICRO_BATCHES = 2 };
#define CHECK(call) ((call) == OFFSTEP_OK ? (void)0 : (puts(offstep_hooks_last_error()), exit(1)))

int main(int argc, char** argv) {
  const size_t length = start_model(argc, argv);
  const float before = held_out_loss(length);
  offstep_hooks* hooks;
  offstep_hooks_config config;
  offstep_hooks_config_init(&config, sizeof config);
  config.max_grad_norm = 1;
  CHECK(offstep_hooks_create(&config, &hooks));
  CHECK(offstep_hooks_register(hooks, "embedding", weights, EMBEDDING, 0));
  CHECK(offstep_hooks_register(hooks, "output", weights + EMBEDDING, OUTPUT, 0.1));

  for (int step = 1; step <= STEPS; ++step) {
    for (int micro_batch = 0; micro_batch < MICRO_BATCHES; ++micro_batch) {
      CHECK(offstep_hooks_before_gradient_write(hooks, gradient, PARAMS, NULL));
      backward_on_a_batch(length);
      CHECK(offstep_hooks_gradient_ready(hooks, weights, PARAMS, gradient, NULL));
    }
    CHECK(offstep_hooks_step(hooks, 1e-2, 1.0 / (BATCH * MICRO_BATCHES), NULL));
  }

  printf("held-out loss %.3f -> %.3f\n", before, held_out_loss(length));
  offstep_hooks_destroy(hooks);
  return 0;
}
