/* The model that the C examples train, with bf16 weights and gradients. It sums an embedding of
 * each of the last few bytes of a text, applies tanh, and predicts the next byte. */
#ifndef TINY_MODEL_H
#define TINY_MODEL_H

#include <math.h>
#include <stdint.h>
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

static uint64_t random_state = 1;

static size_t random_below(size_t limit) {
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return (size_t)(random_state >> 33) % limit;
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

/* Reads the text that the command line names, and draws the weights. Returns the text's length. */
static size_t start_model(int argc, char** argv) {
  FILE* file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  const size_t length = file ? fread(text, 1, MAX_TEXT, file) : 0;
  if (file) fclose(file);
  if (length < 100) {
    fprintf(stderr, "usage: %s FILE, with at least 100 bytes of text\n", argv[0]);
    exit(2);
  }
  for (int i = 0; i < PARAMS; ++i) weights[i] = to_bf16((float)random_below(201) / 1000 - 0.1F);
  return length;
}

/* Fills `gradient` with the sum over a batch. */
static void backward_on_a_batch(size_t length) {
  memset(sums, 0, sizeof sums);
  for (int taken = 0; taken < BATCH; ++taken) {
    const size_t at = CONTEXT + random_below(length - CONTEXT);
    forward_and_backward(at % 10 == 0 ? at - 1 : at);
  }
  for (int i = 0; i < PARAMS; ++i) gradient[i] = to_bf16(sums[i]);
}

#endif
