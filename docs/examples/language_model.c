/* Trains a small character-level language model on a text file, with bf16 weights and gradients.
 *
 *   cc language_model.c $(pkg-config --cflags --libs offstep) -lm -o language_model
 *   ./language_model LICENSE
 */
#include <offstep/offstep.h>

#include "tiny_model.h"

static void check(offstep_status status) {
  if (status == OFFSTEP_OK) return;
  fprintf(stderr, "%s\n", offstep_last_error());
  exit(1);
}

static offstep_optimizer* make_optimizer(void) {
  offstep_optimizer* optimizer;
  offstep_config config;
  offstep_config_init(&config, sizeof config);
  config.transfer = OFFSTEP_TRANSFER_STREAM; /* as GPU tensors would be */
  check(offstep_create(&config, &optimizer));

  offstep_group group;
  offstep_group_init(&group, sizeof group);
  group.lr = 1e-2;
  check(offstep_set_group(optimizer, 0, &group));

  offstep_tensor tensors[2];
  for (int i = 0; i < 2; ++i) {
    offstep_tensor_init(&tensors[i], sizeof tensors[i]);
    tensors[i].index = i;
    tensors[i].name = i == 0 ? "embedding" : "output";
    tensors[i].weights = i == 0 ? weights : weights + EMBEDDING;
    tensors[i].element_count = i == 0 ? EMBEDDING : OUTPUT;
    tensors[i].dtype = OFFSTEP_BF16;
  }
  check(offstep_add_tensors(optimizer, tensors, 2));
  return optimizer;
}

int main(int argc, char** argv) {
  const size_t length = start_model(argc, argv);
  const float before = held_out_loss(length);

  offstep_optimizer* optimizer = make_optimizer();
  const void* gradients[2] = {gradient, gradient + EMBEDDING};
  offstep_step_options options;
  offstep_step_options_init(&options, sizeof options);
  options.gradients = gradients;
  options.gradient_count = 2;
  options.gradient_scale = 1.0 / BATCH;
  options.max_grad_norm = 1;

  for (int step = 0; step < STEPS; ++step) {
    backward_on_a_batch(length);
    check(offstep_step(optimizer, &options));
  }

  offstep_stats stats;
  stats.size = sizeof stats;
  check(offstep_get_stats(optimizer, &stats));
  printf("held-out loss %.3f -> %.3f on %s\n", before, held_out_loss(length), stats.simd_target);
  offstep_destroy(optimizer);
  return 0;
}
