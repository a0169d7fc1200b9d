/* Trains a deep residual network whose weights are paged through an eighth of their size. The host
 * backend stands in for a GPU: there, the loops over a weight would be kernels on your stream.
 *
 *   cc paged_model.c $(pkg-config --cflags --libs offstep) -o paged_model
 *   ./paged_model
 */
#include <offstep/pager.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 24, WIDTH = 32, BATCH = 16, STEPS = 200 };

typedef float Matrix[WIDTH][WIDTH];
typedef float Batch[BATCH][WIDTH];

static Matrix host_weights[LAYERS], gradients[LAYERS];
static Batch activations[LAYERS + 1];
static offstep_pager* pager;
static offstep_optimizer* optimizer;

static void check(offstep_status status) {
  if (status == OFFSTEP_OK) return;
  fprintf(stderr, "%s\n", offstep_last_error());
  exit(1);
}

static float noise(void) {
  static uint32_t state = 1;
  state = state * 1664525U + 1013904223U;
  return (float)(state >> 8) / (1 << 23) - 1;
}

static void set_up(void) {
  check(offstep_pager_create(OFFSTEP_HOST, &pager));
  offstep_config config;
  offstep_config_init(&config, sizeof config);
  config.step_in_backward = 1;
  check(offstep_create(&config, &optimizer));
  offstep_group group;
  offstep_group_init(&group, sizeof group);
  group.lr = 1e-3;
  check(offstep_set_group(optimizer, 0, &group));

  offstep_tensor tensors[LAYERS];
  for (int layer = 0; layer < LAYERS; ++layer) {
    for (int out = 0; out < WIDTH; ++out) {
      for (int in = 0; in < WIDTH; ++in) host_weights[layer][out][in] = 0.05F * noise();
    }
    /* The pager comes first. The optimizer then steps the same memory. */
    check(offstep_pager_add(pager, layer, NULL, host_weights[layer], sizeof(Matrix), 1));
    offstep_tensor_init(&tensors[layer], sizeof tensors[layer]);
    tensors[layer].index = layer;
    tensors[layer].weights = host_weights[layer];
    tensors[layer].element_count = sizeof(Matrix) / sizeof(float);
    tensors[layer].dtype = OFFSTEP_FP32;
  }
  check(offstep_add_tensors(optimizer, tensors, LAYERS));
  check(offstep_pager_set_memory(pager, NULL, 3 * sizeof(Matrix)));
}

static float leaky_slope(float x) {
  return x > 0 ? 1 : 0.5F;
}

/* y = x + W leaky_relu(x) */
static void forward(int32_t layer) {
  void* paged;
  check(offstep_pager_acquire(pager, &layer, 1, NULL, &paged));
  const float* weight = paged;
  for (int row = 0; row < BATCH; ++row) {
    const float* x = activations[layer][row];
    for (int out = 0; out < WIDTH; ++out) {
      float sum = x[out];
      for (int in = 0; in < WIDTH; ++in)
        sum += weight[out * WIDTH + in] * leaky_slope(x[in]) * x[in];
      activations[layer + 1][row][out] = sum;
    }
  }
  check(offstep_pager_release(pager, &layer, 1, NULL));
}

/* Turns the gradient of the layer's output into that of its input, and starts the layer's step. */
static void backward(int32_t layer, Batch delta) {
  check(offstep_before_gradient_write(optimizer, layer));
  memset(gradients[layer], 0, sizeof(Matrix));
  void* paged;
  check(offstep_pager_acquire(pager, &layer, 1, NULL, &paged));
  const float* weight = paged;
  for (int row = 0; row < BATCH; ++row) {
    const float* x = activations[layer][row];
    float dy[WIDTH];
    memcpy(dy, delta[row], sizeof dy);
    for (int out = 0; out < WIDTH; ++out) {
      for (int in = 0; in < WIDTH; ++in) {
        gradients[layer][out][in] += dy[out] * leaky_slope(x[in]) * x[in];
        delta[row][in] += dy[out] * leaky_slope(x[in]) * weight[out * WIDTH + in];
      }
    }
  }
  check(offstep_pager_release(pager, &layer, 1, NULL));
  check(offstep_gradient_ready(optimizer, layer, gradients[layer], NULL));
}

/* The task is to add each vector to its own reverse. Returns the mean squared error. */
static float train_on_a_batch(void) {
  for (int row = 0; row < BATCH; ++row) {
    for (int i = 0; i < WIDTH; ++i) activations[0][row][i] = 2 * noise();
  }
  for (int layer = 0; layer < LAYERS; ++layer) forward(layer);
  Batch delta;
  float loss = 0;
  for (int row = 0; row < BATCH; ++row) {
    const float* x = activations[0][row];
    for (int i = 0; i < WIDTH; ++i) {
      const float error = activations[LAYERS][row][i] - x[i] - x[WIDTH - 1 - i];
      loss += error * error / (BATCH * WIDTH);
      delta[row][i] = 2 * error / (BATCH * WIDTH);
    }
  }
  for (int layer = LAYERS - 1; layer >= 0; --layer) backward(layer, delta);
  check(offstep_pager_end_pass(pager));

  offstep_step_options options;
  offstep_step_options_init(&options, sizeof options);
  options.overlap = 1; /* each acquire waits for its own weight's step */
  check(offstep_step(optimizer, &options));
  return loss;
}

int main(void) {
  set_up();
  const float first = train_on_a_batch();
  float last = first;
  for (int step = 1; step < STEPS; ++step) last = train_on_a_batch();

  offstep_pager_stats stats;
  stats.size = sizeof stats;
  check(offstep_pager_get_stats(pager, &stats));
  printf("loss %.3f -> %.3f, with %lld of %lld bytes on the device\n", first, last,
         (long long)stats.peak_device_bytes, (long long)stats.host_bytes);
  offstep_destroy(optimizer);
  offstep_pager_destroy(pager);
  return 0;
}
