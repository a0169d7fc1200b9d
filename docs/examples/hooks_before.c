/* A trainer with an AdamW of its own. hooks_after.c is the same trainer on offstep. */
#include "tiny_model.h"

enum { MICRO_BATCHES = 2 };
static float total[PARAMS], exp_avg[PARAMS], exp_avg_sq[PARAMS];

static void adamw(int step, float lr, float scale) {
  float squares = 0;
  for (int i = 0; i < PARAMS; ++i) squares += total[i] * total[i];
  scale *= fminf(1, 1 / (scale * sqrtf(squares) + 1e-6F));
  const float correction1 = 1 - powf(0.9F, (float)step);
  const float correction2 = 1 - powf(0.999F, (float)step);
  for (int i = 0; i < PARAMS; ++i) {
    const float g = scale * total[i], decay = i < EMBEDDING ? 0 : 0.1F;
    exp_avg[i] = 0.9F * exp_avg[i] + 0.1F * g;
    exp_avg_sq[i] = 0.999F * exp_avg_sq[i] + 0.001F * g * g;
    const float change = exp_avg[i] / correction1 / (sqrtf(exp_avg_sq[i] / correction2) + 1e-8F);
    weights[i] = to_bf16(from_bf16(weights[i]) * (1 - lr * decay) - lr * change);
    total[i] = 0;
  }
}

int main(int argc, char** argv) {
  const size_t length = start_model(argc, argv);
  const float before = held_out_loss(length);

  for (int step = 1; step <= STEPS; ++step) {
    for (int micro_batch = 0; micro_batch < MICRO_BATCHES; ++micro_batch) {
      backward_on_a_batch(length);
      for (int i = 0; i < PARAMS; ++i) total[i] += from_bf16(gradient[i]);
    }
    adamw(step, 1e-2F, 1.0F / (BATCH * MICRO_BATCHES));
  }

  printf("held-out loss %.3f -> %.3f\n", before, held_out_loss(length));
  return 0;
}
