/* Trains a small character-level language model on a text file, with bf16 weights and gradients.
 *
 *   cc language_model.c $(pkg-config --cflags --libs offstep) -lm -o language_model
 *   ./language_model LICENSE
 *
 * The model sums an embedding of each of the last few bytes, applies tanh, and predicts the next.
 */
#include <math.h>
#include <offstep/offstep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BYTES = 128, CONTEXT = 4, WIDTH = 32, BATCH = 32, STEPS = 300, MAX_TEXT = 1 << 20 };
enum { EMBEDDING = CONTEXT * BYTES * WIDTH, OUTPUT = BYTES * WIDTH, PARAMS = EMBEDDING + OUTPUT };

static uint16_t weights[PARAMS], gradient[PARAMS]; /* two tensors, end to end */
static float sums[PARAMS];
static unsigned char text[MAX_TEXT];

static float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)((bits + 0x8000) >> 16);
}

static size_t random_below(size_t limit) {
  static uint64_t state = 1;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (size_t)(state >> 33) % limit;
}

/* Returns the loss of predicting text[at], and adds its gradient to sums. */
static float forward_and_backward(size_t at) {
  int rows[CONTEXT];
  float hidden[WIDTH] = {0}, hidden_gradient[WIDTH] = {0}, odds[BYTES], total = 0;
  for (int back = 0; back < CONTEXT; ++back) {
    rows[back] = (back * BYTES + text[at - 1 - back] % BYTES) * WIDTH;
    for (int i = 0; i < WIDTH; ++i) hidden[i] += from_bf16(weights[rows[back] + i]);
  }
  for (int i = 0; i < WIDTH; ++i) hidden[i] = tanhf(hidden[i]);
  for (int next = 0; next < BYTES; ++next) {
    float logit = 0;
    for (int i = 0; i < WIDTH; ++i)
      logit += hidden[i] * from_bf16(weights[EMBEDDING + next * WIDTH + i]);
    total += odds[next] = expf(logit);
  }

  for (int next = 0; next < BYTES; ++next) {
    const float error = odds[next] / total - (float)(next == text[at] % BYTES);
    for (int i = 0; i < WIDTH; ++i) {
      sums[EMBEDDING + next * WIDTH + i] += error * hidden[i];
      hidden_gradient[i] += error * from_bf16(weights[EMBEDDING + next * WIDTH + i]);
    }
  }
  for (int back = 0; back < CONTEXT; ++back) {
    for (int i = 0; i < WIDTH; ++i)
      sums[rows[back] + i] += hidden_gradient[i] * (1 - hidden[i] * hidden[i]);
  }
  return -logf(odds[text[at] % BYTES] / total);
}

/* Every tenth byte is held out. */
static float held_out_loss(size_t length) {
  float total = 0, count = 0;
  for (size_t at = 10; at < length; at += 10, ++count) total += forward_and_backward(at);
  return total / count;
}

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
  FILE* file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  const size_t length = file ? fread(text, 1, MAX_TEXT, file) : 0;
  if (file) fclose(file);
  if (length < 100) {
    fprintf(stderr, "usage: %s FILE, with at least 100 bytes of text\n", argv[0]);
    return 2;
  }
  for (int i = 0; i < PARAMS; ++i) weights[i] = to_bf16((float)random_below(201) / 1000 - 0.1F);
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
    memset(sums, 0, sizeof sums);
    for (int taken = 0; taken < BATCH; ++taken) {
      const size_t at = CONTEXT + random_below(length - CONTEXT);
      forward_and_backward(at % 10 == 0 ? at - 1 : at);
    }
    for (int i = 0; i < PARAMS; ++i) gradient[i] = to_bf16(sums[i]);
    check(offstep_step(optimizer, &options));
  }

  offstep_stats stats;
  stats.size = sizeof stats;
  check(offstep_get_stats(optimizer, &stats));
  printf("held-out loss %.3f -> %.3f on %s\n", before, held_out_loss(length), stats.simd_target);
  offstep_destroy(optimizer);
  return 0;
}
